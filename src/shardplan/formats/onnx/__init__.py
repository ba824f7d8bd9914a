"""ONNX models, and the files that ONNX Runtime writes about them."""
