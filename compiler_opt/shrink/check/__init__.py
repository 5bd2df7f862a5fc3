"""What `check` finds out about a binary and its plan.

Start at `findings.py`.
"""
