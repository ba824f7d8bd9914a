"""Formulations and searches for the sharding problem."""
