"""Bandits beside SMPyBandits and Vowpal Wabbit."""
