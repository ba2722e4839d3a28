"""People who differ: by group, over time, by latent class, or by random weights."""
