"""Makes the user's real build smaller, and keeps it right. It does not need the learning side.

Start at `shrinker.py`, which runs the steps: `flags` finds the build flags, `search` tunes on top,
`guards` judge each binary, and `plan` stores the outcome, which `launcher` applies in a build.
`tuner.py` runs the search alone. Both end in `verification.py` and `publishing.py`.
"""
