from edge_yolo.accuracy.v1_loss import v1_loss

__all__ = ["v1_loss"]
