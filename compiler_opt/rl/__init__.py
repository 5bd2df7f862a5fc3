"""Episodes and rewards: runners, policies and collection."""
