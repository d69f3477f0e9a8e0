"""Passes over ONNX graphs, in `exports`, `precision` and `cpu`, and the Model and tools that they share."""
