"""Hashes that name stored things. What goes into one is part of a released format."""

from __future__ import annotations

import hashlib


def fingerprint(*parts: object) -> str:
    """Hashes plain values, and records with the names of their fields."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
