"""A policy answers a compiler's questions. These are its kinds, and how each is stored.

Start at `interface.py`, then `network.py` for our own network, and `loading.py`.
"""
