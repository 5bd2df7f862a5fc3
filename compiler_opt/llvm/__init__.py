"""Talks to clang, the linkers and LLVM's tools, and reads what they write. It knows no learning.

Start at `session.py` for a compile that asks questions, and at `objects` for object files.
"""
