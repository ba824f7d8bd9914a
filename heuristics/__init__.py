"""Greedy rules, dynamic programs and local search: baselines, warm starts and fallbacks."""
