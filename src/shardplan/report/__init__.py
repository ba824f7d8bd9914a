"""Plots, and the HTML pages made from them."""
