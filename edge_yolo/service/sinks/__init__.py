"""Where a pipeline's results go."""
