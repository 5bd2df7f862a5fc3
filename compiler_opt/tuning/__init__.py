"""The search for one code base's best decisions."""
