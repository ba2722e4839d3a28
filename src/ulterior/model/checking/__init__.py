"""Checks what users give against an MDP, and puts it in the form that kernels read."""
