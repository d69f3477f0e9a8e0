"""Labelled images in COCO's and YOLO's formats, and anchors for them."""
