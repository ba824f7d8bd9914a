"""Runs suites of experiments and summarises their results."""
