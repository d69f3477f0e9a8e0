"""The only import of pycuda: the device, its memory and streams, and the kernels' launches."""
