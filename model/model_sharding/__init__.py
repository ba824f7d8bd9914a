"""The model-sharding problem: splitting each operator of a model across a mesh."""
