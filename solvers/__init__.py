"""CP-SAT and MIP formulations, and the driver that joins them to the heuristics."""
