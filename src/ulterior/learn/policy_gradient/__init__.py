"""REINFORCE, actor-critic and the natural policy gradient."""
