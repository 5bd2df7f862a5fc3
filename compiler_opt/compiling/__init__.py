"""One module or link, compiled under settings or an advisor. Learning and shrinking both use it.

Start at `workspace.py`, which opens a corpus with its compiler, and `module_compiler.py`.
`setting.py` and `kinds.py` say what a trial can change, and `workers` runs many trials at once.
"""
