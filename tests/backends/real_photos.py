"""Trained models on real photos, against the CPU's boxes."""

from contextlib import closing

import cv2

from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.media.images import read_image
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.backends.backends import Reference, assert_same, gpu_backend
from tests.real_data import real

MODELS = ("yolov5n", "yolo11n", "yolo26n", "yolox_nano")
PHOTOS = {5001: (1500, 1000), 184324: (3775, 1571), 252219: (1080, 1920), 397133: None}


def check_real_photos(device, name, **tolerance):
    model = prepare(real(f"models/{name}.onnx"), Hints()).model()
    reference = Reference(model)
    with closing(gpu_backend(device, model)) as backend:
        for number, width_height in PHOTOS.items():
            pixels = read_image(real(f"coco/images/{number:012}.jpg"))
            frame = Frame.from_array(cv2.resize(pixels, width_height) if width_height else pixels)
            for settings in (Settings(), Settings(conf=0.001, multi_label=True)):
                (found,) = backend.detect([frame], settings)
                assert len(found)
                assert_same(found, reference(frame, settings), **tolerance)
