"""Applies a plan or a policy inside the user's build. Starts once per file, so imports little."""
