"""Video whose frames stay on the GPU, each way checked against the same frames in system memory."""
