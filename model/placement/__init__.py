"""The placement problem: which device runs each node."""
