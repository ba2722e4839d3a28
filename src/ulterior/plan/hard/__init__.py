"""The engines of dynamic programming with a hard maximum."""
