"""What every layer stands on: errors, compiled kernels, threads, progress and saved files."""
