"""Searches one code base for its best inlining rules, attributes and compiler options.

Start at `climb.py`, the one loop, then `search.py`, which runs it over a corpus in rounds, and
`rule_search.py`, which is what the commands use.
"""
