"""Runs tasks on local processes or on Dask, and accounts for those that fail.

Start at `executors.py`, then `fan_out.py`.
"""
