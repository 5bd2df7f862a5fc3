"""Scripts that do not ship."""
