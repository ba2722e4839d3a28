"""Off-policy evaluation and learning, from a log."""
