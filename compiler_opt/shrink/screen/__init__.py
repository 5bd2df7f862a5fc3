"""Refuses unsafe settings during a search, where no linked binary exists for the guards to read.

Start at `screen.py`, which holds one compile against the plain one.
"""
