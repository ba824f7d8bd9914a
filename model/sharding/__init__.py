"""The sharding problem: how each operator is split across a mesh."""
