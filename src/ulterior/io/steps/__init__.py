"""Tables of decisions, and of the MDP that they were made in."""
