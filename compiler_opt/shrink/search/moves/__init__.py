"""The moves of the search, one in each file. Each proposes settings and is sent their trials.

Start at `bundle.py`, the simplest.
"""
