"""The engines of soft dynamic programming."""
