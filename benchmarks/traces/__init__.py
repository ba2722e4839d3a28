"""Map matching beside fastmm, and fits to GPS traces."""
