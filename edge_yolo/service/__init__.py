"""A Pipeline: its file, its sinks and its page. `detect` and `run` both build one."""
