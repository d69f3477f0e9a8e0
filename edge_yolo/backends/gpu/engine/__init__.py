"""The only import of TensorRT: building, storing and running engines."""
