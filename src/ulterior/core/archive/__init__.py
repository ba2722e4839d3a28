"""Saved results: the file, the schema of each kind, and the migrations."""
