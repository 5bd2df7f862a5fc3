"""A linked binary, read once: its sections, symbols, code, calls, stack and sizes.

Start at `image.py`. `code_reader.py` reads its code into a `call_graph.py`, a function at a time
in `frames.py`, and `bounds.py` says how deep that can get. `link_model.py` predicts a size with no
link.
"""
