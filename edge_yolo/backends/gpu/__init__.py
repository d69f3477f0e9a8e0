"""The GPU backend, on TensorRT and our kernels."""
