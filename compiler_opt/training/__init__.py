"""Trains a policy with tf-agents, on one replica or many.

Start at `trainer.py` for the loop, and at any file in `algorithms` for a learner.
"""
