"""What runs a network: frames in, detections out."""
