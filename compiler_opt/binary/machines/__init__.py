"""What each processor's instructions do to its registers, its stack and the flow of control.

Start at `machine.py`. Each other file translates one processor's instructions into its terms.
"""
