"""How well a model's detections match labels: `eval`, and its report."""
