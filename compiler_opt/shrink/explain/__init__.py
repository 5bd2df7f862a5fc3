"""Where the bytes and the stack of any ELF binary go.

Start at `explanation.py`, which puts the views together.
"""
