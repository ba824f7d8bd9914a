"""The weight-sync planner: the rounds that move a whole model's arrays."""
