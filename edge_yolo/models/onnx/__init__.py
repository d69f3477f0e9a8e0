"""Reading ONNX exports: recognise the head, prove and cut the tail, and free the sizes."""
