"""The tracker: ids that follow objects through time, at any frame rate."""
