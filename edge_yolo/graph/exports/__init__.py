"""From an ONNX file to a prepared Model: read it, recognise its head, cut its tail and free its shape."""
