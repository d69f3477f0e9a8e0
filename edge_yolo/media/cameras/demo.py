"""`demo://live`: the built-in scene at a camera's pace, without end."""

import threading
import time
from collections.abc import Generator
from dataclasses import replace

from edge_yolo.core.frame import Frame
from edge_yolo.media import scene
from edge_yolo.media.cameras.camera import Camera
from edge_yolo.media.cameras.intake import Intake
from edge_yolo.media.sampling import Sampler


class DemoCapture:
    path = "the built-in scene"
    recorded = False

    def __init__(self, camera: Camera, intake: Intake | None = None) -> None:
        self._camera, self._intake = camera, intake or Intake(Sampler(camera.fps))

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        options, due_s = self._camera.options, time.monotonic()
        for frame, _ in scene.scene_frames(int(options.get("seed", 0)), size=self._camera.size or scene.SIZE):
            if stopping.wait(due_s - time.monotonic()):
                return
            if admitted := self._intake.picture(None, recorded=False):
                yield replace(frame, index=admitted.number, time_s=admitted.time_s)
            due_s = max(due_s + 1 / int(options.get("fps", scene.FPS)), time.monotonic())
