"""Searches one code base for its best inlining rules, attributes and compiler options.

Start at `climb.py`, the one loop, and then `search.py`, which runs it over a corpus.
"""
