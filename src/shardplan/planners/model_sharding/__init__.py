"""The model-sharding planner: how each operator of an ONNX model is split."""
