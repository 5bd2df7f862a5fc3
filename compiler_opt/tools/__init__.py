"""The commands: one file of flags and a `main` for each. Gin is read here, and nowhere below.

Start at `main.py`, which picks the command, and `cli.py`, which all of them share.
"""
