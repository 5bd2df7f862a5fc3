"""The ways to learn, one file each. `interface.py` says what the training loop asks of one."""
