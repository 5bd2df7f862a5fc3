"""The guards: each compares a binary that comes out with the one that the user ships.

Start at `comparison.py` for what a guard is, and `guarded_build.py` for the list of them.
"""
