"""Heuristics for the weight-sync problem."""
