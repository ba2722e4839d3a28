"""Maximum Entropy inverse RL. Start with `irl`."""
