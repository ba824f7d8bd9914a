"""The placement planner: which device runs each node."""
