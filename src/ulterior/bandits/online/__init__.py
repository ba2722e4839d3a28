"""Bandits that decide and learn as they go, and their simulation."""
