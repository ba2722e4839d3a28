"""Imitation with no reward: behaviour cloning and DAgger."""
