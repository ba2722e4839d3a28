"""Inverse RL from a simulator, beside GAIL; and `train` on harder tasks."""
