"""From a model's file to a prepared model."""
