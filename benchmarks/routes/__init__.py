"""Route choice, beside the usual method on SciPy."""
