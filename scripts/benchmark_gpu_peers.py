"""What benchmark_gpu.py compares with: the work around a YOLOv8 network, in torch or in Ultralytics.

Neither runs a network. Both decode the same fixed head tensors, which are already on the device.
"""

import os
from types import SimpleNamespace

import numpy as np
import torch
from torchvision.ops import batched_nms

from edge_yolo.core.head import HeadSpec
from edge_yolo.core.settings import MAX_CANDIDATES, Settings


def _strides(head: HeadSpec) -> list[int]:
    return [int(level.stride_xy[0]) for level in head.levels]


def _maps(
    head: HeadSpec, outputs: dict[str, np.ndarray], kind: str, device: str, batch: int
) -> list[torch.Tensor]:
    arrays = (outputs[f"{kind}{stride}"] for stride in _strides(head))
    return [
        torch.from_numpy(np.stack([array.reshape(-1, *array.shape[-2:])] * batch)).to(device)
        for array in arrays
    ]


class Torch:
    """Decode and NMS as one would write them by hand. Rows are x1, y1, x2, y2, score, class."""

    def __init__(self, head: HeadSpec, outputs: dict[str, np.ndarray], side: int, device: str) -> None:
        self._device, self._bins = device, head.bins
        self._boxes, self._scores = (_maps(head, outputs, kind, device, 1) for kind in ("boxes", "scores"))
        cells = []
        for stride in _strides(head):
            count = side // stride
            cells += [(x + 0.5, y + 0.5, stride) for y in range(count) for x in range(count)]
        self._centres, self._scales = torch.tensor(cells, device=device).T.split([2, 1])
        self._distances = torch.arange(head.bins, dtype=torch.float32, device=device)

    def wait(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    @torch.inference_mode()
    def select(self, settings: Settings) -> torch.Tensor:
        """Every cell is decoded, as an exported model does it. The rows stay on the device."""
        sides, logits = (
            torch.cat([at.flatten(2) for at in maps], 2)[0] for maps in (self._boxes, self._scores)
        )
        near, far = (self._distances @ sides.view(4, self._bins, -1).softmax(1)).split(2)
        boxes = (torch.cat([self._centres - near, self._centres + far]) * self._scales).T
        table = logits.sigmoid()
        if settings.multi_label:
            labels, cells = torch.nonzero(table > settings.conf, as_tuple=True)
            scores = table[labels, cells]
        else:
            scores, labels = table.max(0)
            (cells,) = torch.nonzero(scores > settings.conf, as_tuple=True)
            scores, labels = scores[cells], labels[cells]
        assert len(scores) <= MAX_CANDIDATES  # beyond that we keep only the best, and would do less work
        kept = batched_nms(boxes[cells], scores, labels, settings.iou)[: settings.max_det]
        return torch.column_stack([boxes[cells[kept]], scores[kept], labels[kept]])


class Ultralytics:
    """Its own predictor and Detect layer, whose last convolutions are replaced by their fixed outputs.

    With a .pt file it `decodes` in eager torch. An engine does that itself, as part of the network.
    """

    name = "Ultralytics"

    def __init__(
        self,
        head: HeadSpec,
        outputs: dict[str, np.ndarray],
        side: int,
        device: str,
        batch: int,
        decodes: bool,
    ) -> None:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
        from ultralytics.models.yolo.detect import DetectionPredictor
        from ultralytics.nn.modules.head import Detect

        torch.backends.cudnn.allow_tf32 = False  # its box decoding is a convolution, which TF32 would round
        boxes, scores = (_maps(head, outputs, kind, device, batch) for kind in ("boxes", "scores"))
        layer = Detect(nc=head.label_count, ch=(1,) * len(head.levels)).to(device).eval()
        layer.cv2, layer.cv3 = (torch.nn.ModuleList(map(_Fixed, maps)) for maps in (boxes, scores))
        layer.stride = torch.tensor(_strides(head), dtype=torch.float32, device=device)
        with torch.inference_mode():
            decoded = layer(list(boxes))[0]
        self._output = (lambda: layer(list(boxes))) if decodes else decoded.clone  # its NMS writes into it
        predictor = self._predictor = DetectionPredictor(overrides={"conf": Settings().conf, "save": False})
        predictor.device, predictor.imgsz = torch.device(device), (side, side)
        predictor.batch = (["frame"] * batch,)
        names = {number: str(number) for number in range(head.label_count)}
        predictor.model = SimpleNamespace(fp16=False, stride=32, format="engine", pt=False, names=names)

    @torch.inference_mode()
    def around_network(self, frames: list[np.ndarray]) -> tuple[torch.Tensor, list[np.ndarray]]:
        """The network's input, and each frame's rows on the host, at the default thresholds."""
        tensor = self._predictor.preprocess(frames)
        results = self._predictor.postprocess(self._output(), tensor, frames)
        return tensor, [result.boxes.data.cpu().numpy() for result in results]


class _Fixed(torch.nn.Module):
    def __init__(self, output: torch.Tensor) -> None:
        super().__init__()
        self._output = output

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return self._output
