"""Searches for the model-sharding problem."""
