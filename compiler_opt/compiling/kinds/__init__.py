"""The kinds of setting, one in each file.

Start at `../setting.py` for the contract, and `llvm_option.py` for the simplest.
"""
