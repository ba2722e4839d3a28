"""Learning a model from experience, and planning in it."""
