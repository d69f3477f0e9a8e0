"""What each family's outputs look like, and what users say of them. Nothing here imports onnx."""
