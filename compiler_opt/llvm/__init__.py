"""Talks to the compiler. Knows nothing of learning."""
