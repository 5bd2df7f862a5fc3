"""The learners, one in each file.

Start at `interface.py` for the contract, and `cloning.py` for the simplest.
"""
