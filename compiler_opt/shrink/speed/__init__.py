"""How fast a build is, and which of its functions make it so.

Start at `limit.py` for the limit on a slowdown, and `hot_list.py` for what stays built for speed.
"""
