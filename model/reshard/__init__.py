"""The reshard problem: the steps that take arrays from one layout to another."""
