"""The weight-sync problem: moving all the arrays of a model to new layouts."""
