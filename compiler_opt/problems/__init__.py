"""The kinds of decision that a policy can take, one in each file.

Start at `problem.py` for the contract, and `inlining.py` for an example.
"""
