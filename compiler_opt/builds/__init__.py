"""The user's own build and tests: running them, and watching what they compile and link."""
