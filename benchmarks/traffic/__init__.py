"""Traffic assignment beside AequilibraE, and beside averaging."""
