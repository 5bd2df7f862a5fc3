"""The moves of the search, one in each file."""
