"""Two import paths that the manual shows. The code is in `accuracy`."""
