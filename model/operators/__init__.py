"""The operator graph of a model, and the work and time of each operator."""
