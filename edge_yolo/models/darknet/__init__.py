"""A Darknet cfg and its weights as a prepared model."""
