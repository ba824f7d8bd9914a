"""The reshard planner: the steps that take one array from one layout to another."""
