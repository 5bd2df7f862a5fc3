"""A plan: the flags and rules that were found for one code base, as files. It is cheap to import.

Start at `plan.py` for a whole plan, and `index.py` for plan.json.
"""
