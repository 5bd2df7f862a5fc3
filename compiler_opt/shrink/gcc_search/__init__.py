"""Searches gcc's options, for each file and each function, on top of the best build flags.

`units.py` compiles one part of the build aside and weighs it, `choices.py` holds what was kept for
that part, and `search.py` picks the next trial. `step.py` has the user's build confirm the outcome.
"""
