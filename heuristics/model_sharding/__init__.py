"""Heuristics for the model-sharding problem."""
