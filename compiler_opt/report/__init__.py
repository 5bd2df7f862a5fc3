"""Turns results into one HTML page."""
