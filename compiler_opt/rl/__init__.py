"""Compiles a corpus under a policy, and gives each compile its reward.

Start at `compilation_runner.py` for one compile, and `collector.py` for a whole corpus.
"""
