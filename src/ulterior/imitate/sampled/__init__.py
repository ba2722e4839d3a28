"""Maximum Entropy inverse RL from a simulator alone."""
