"""Exact sums over all routes, by sparse elimination; and the search for the best ones."""
