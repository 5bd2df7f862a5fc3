"""Holds each binary that comes out against the one that the user ships. See docs/guards.md."""
