"""A family name for a recognised head. Generations that share a head are told apart for people's sake."""

import re

from edge_yolo.core.head import BoxRule, ExtraRule, HeadSpec, ScoreRule
from edge_yolo.models.layouts.families import FAMILIES
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata
from edge_yolo.models.onnx.network import Network, attributes


def family_of(head: HeadSpec, trunk: Network, metadata: Metadata, hints: Hints) -> str:
    """The spec's or the metadata's word is taken only for a family that has this very head."""
    described = re.search(r"yolov?\d+", str(metadata.get("description", "")).lower())
    for claim in (hints.family, described and described[0]):
        if claim and claim in FAMILIES and FAMILIES[claim].box_rule is head.box_rule:
            return claim
    if head.box_rule is BoxRule.CELL_EXP:
        return "yolox"
    if head.box_rule is BoxRule.ANCHOR_EXP:
        if head.score_rule is ScoreRule.SOFTMAX:
            return "yolov2"
        return "yolov3" if head.levels[0].centre_gain == 1 else "yolov4"
    if head.extra and head.extra.rule is ExtraRule.POINTS_ANCHORED:
        return "yolov5"  # its face models pool as YOLOv7 does
    if head.box_rule is BoxRule.ANCHOR_SQUARE:
        pools = (attributes(node) for node in trunk.nodes if node.op_type == "MaxPool")
        return "yolov7" if any(pool.get("strides") == [2, 2] for pool in pools) else "yolov5"
    attends = any(node.op_type == "Softmax" for node in trunk.nodes)
    if head.bins == 1:
        return "yolo26" if attends or not head.nms else "yolov6"
    if not head.nms:
        return "yolov10"
    if not attends:
        return "yolov8"
    return "yolo11" if any(node.op_type == "MaxPool" for node in trunk.nodes) else "yolo12"
