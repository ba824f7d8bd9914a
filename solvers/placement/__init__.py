"""Formulations and searches for the placement problem."""
