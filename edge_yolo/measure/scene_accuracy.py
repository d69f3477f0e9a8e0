from edge_yolo.accuracy.demo_scene import scene_accuracy

__all__ = ["scene_accuracy"]
