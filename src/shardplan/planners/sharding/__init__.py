"""The sharding planner: one strategy per node of a pairwise problem."""
