"""Heuristics for the reshard problem."""
