"""The kinds of setting, one in each file."""
