"""Meshes, layouts and boxes: how an array lies on devices."""
