"""`compiler-opt-cc`, which applies a plan or a policy inside the user's build.

Start at `steering.py`. It runs once for each file of a build, so it imports little.
"""
