"""What learning stores: corpora, traces and snapshots.

Start at `corpus.py`, then `trace.py`, then `snapshot/writer.py`.
"""
