"""Speed beside the fastest peers. `python -m benchmarks` runs every suite."""
