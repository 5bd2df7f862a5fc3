"""The user's own build and tests: running them, and recording what they compile and link.

Start at `build_run.py`, and at `link_record.py` for links. `extract` turns a build into a corpus.
"""
