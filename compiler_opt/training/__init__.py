"""Learning, with tf-agents."""
