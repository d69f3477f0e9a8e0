"""From a prepared model to a checked engine."""
