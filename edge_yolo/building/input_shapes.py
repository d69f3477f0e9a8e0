"""Moved to tensorrt_graph.py."""

from edge_yolo.building.tensorrt_graph import fixed

__all__ = ["fixed"]
