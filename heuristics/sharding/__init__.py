"""Heuristics for the sharding problem."""
