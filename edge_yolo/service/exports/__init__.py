"""What `detect` writes beside its JSON lines: annotated copies, data sets, crops and a table."""
