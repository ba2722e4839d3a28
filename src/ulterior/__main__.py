"""Runs the command line as `python -m ulterior`."""

from ulterior.cli.app import main

main()
