"""Feeding a backend from cameras and files, and taking its results to trackers, zones and sinks."""
