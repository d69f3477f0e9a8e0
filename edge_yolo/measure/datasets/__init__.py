"""Reading labelled images, in COCO's or YOLO's format."""
