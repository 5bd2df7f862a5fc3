"""Finds the build flags, such as -Oz and section collection, and repairs what they break.

Start at `flag_search.py`. Each of its trials is a whole build, which `build_unit.py` runs.
"""
