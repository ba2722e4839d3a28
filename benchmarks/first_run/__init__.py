"""The first run after an install, which compiles, beside the second."""
