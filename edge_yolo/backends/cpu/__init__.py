"""The CPU backend, on ONNX Runtime."""
