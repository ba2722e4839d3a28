"""Policies: held as tables, or as functions with parameters to learn."""
