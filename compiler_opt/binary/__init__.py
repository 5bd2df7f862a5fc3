"""A linked binary, read once: its sections, symbols, code, calls, stack and sizes.

Start at `image.py`. `call_graph.py` builds on it. `link_model.py` predicts a size with no link.
"""
