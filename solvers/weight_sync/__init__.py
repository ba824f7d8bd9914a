"""Formulations and searches for the weight-sync problem."""
