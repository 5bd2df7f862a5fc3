"""Flags and main(), one file per command."""
