"""Placement of ONNX models: building the problem, and exporting and running plans."""
