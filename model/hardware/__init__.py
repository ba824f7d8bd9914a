"""Devices, clusters, and the topology that joins them."""
