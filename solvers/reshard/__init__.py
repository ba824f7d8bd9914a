"""Formulations and searches for the reshard problem."""
