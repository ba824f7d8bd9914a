"""Collectives: their schedules, their cost, and fits to measurements."""
