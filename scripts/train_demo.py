"""Train the demo model on the demo scene and export it as a decoded YOLOv5 ONNX. This alone needs torch.

Usage: python scripts/train_demo.py [--steps N] [--out FILE]
"""

import argparse
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edge_yolo.core.detections import Detections
from edge_yolo.datasets.anchors import cluster
from edge_yolo.media.scene import NAMES, SIZE, scene_frames
from edge_yolo.models.layouts.v5_yaml import Architecture, Layer, read_architecture

ASSETS = Path(__file__).parents[1] / "edge_yolo" / "assets"
INPUT_SIDE = 512
TRAINING_SEEDS = range(1_000_000, 1_002_000)  # tests and the demo use small seeds
CROP_SIDES = (160, 192, 224, 256)
ZOOMS = (0.6, 1.45)  # of the scene as the exported network sees it
BATCH = 16
PAD = 114

Scene = tuple[NDArray[np.uint8], Detections]


class Conv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, pad: int | None = None):
        convolution = nn.Conv2d(
            inputs, outputs, kernel, stride, kernel // 2 if pad is None else pad, bias=False
        )
        super().__init__(convolution, nn.BatchNorm2d(outputs, momentum=0.03), nn.SiLU())


class C3(nn.Module):
    """Half the channels go through bottlenecks, and half go round them."""

    def __init__(self, repeats: int, inputs: int, outputs: int, residual: bool = True):
        super().__init__()
        half = outputs // 2
        self.through, self.around, self.merge = Conv(inputs, half), Conv(inputs, half), Conv(outputs, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(Conv(half, half), Conv(half, half, 3)) for _ in range(repeats)
        )
        self.residual = residual

    def forward(self, features: Tensor) -> Tensor:
        deep = self.through(features)
        for block in self.blocks:
            deep = deep + block(deep) if self.residual else block(deep)
        return self.merge(torch.cat([deep, self.around(features)], 1))


class SPPF(nn.Module):
    def __init__(self, inputs: int, outputs: int, window: int):
        super().__init__()
        self.narrow, self.merge = Conv(inputs, inputs // 2), Conv(2 * inputs, outputs)
        self.pool = nn.MaxPool2d(window, 1, window // 2)

    def forward(self, features: Tensor) -> Tensor:
        pooled = [self.narrow(features)]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        return self.merge(torch.cat(pooled, 1))


def make_module(layer: Layer, inputs: int) -> nn.Module:
    match layer.module:
        case "Conv":
            return Conv(inputs, *layer.arguments)
        case "C3":
            return C3(layer.repeats, inputs, *layer.arguments)
        case "SPPF":
            return SPPF(inputs, *layer.arguments)
        case "nn.Upsample":
            return nn.Upsample(scale_factor=layer.arguments[1])
        case "Concat":
            return nn.Identity()  # Network joins every layer's sources
    raise SystemExit(f"This script has no {layer.module} module.")


class Network(nn.Module):
    def __init__(self, architecture: Architecture, anchors_px: Tensor):
        super().__init__()
        *self.layers, self.detect = architecture.layers
        channels = [layer.channels for layer in self.layers] + [3]  # the image is source -1
        self.body = nn.ModuleList(make_module(layer, channels[layer.sources[0]]) for layer in self.layers)
        self.heads = nn.ModuleList(
            nn.Conv2d(channels[at], self.detect.channels, 1) for at in self.detect.sources
        )
        self.strides, self.anchors_px = architecture.strides, anchors_px
        self.per_cell, self.per_box = architecture.anchors_per_cell, architecture.classes + 5
        for head in self.heads:
            head.bias.data.view(self.per_cell, -1)[:, 4] = -4.5  # nearly every box is background

    def logits(self, images: Tensor) -> list[Tensor]:
        """For each level, batch x anchors x rows x columns x (x, y, w, h, objectness, classes)."""
        outputs = {-1: images}
        for number, (layer, module) in enumerate(zip(self.layers, self.body, strict=True)):
            sources = [outputs[source] for source in layer.sources]
            outputs[number] = module(torch.cat(sources, 1) if len(sources) > 1 else sources[0])
        levels = []
        for head, source in zip(self.heads, self.detect.sources, strict=True):
            raw = head(outputs[source])
            batch, _, rows, columns = map(int, raw.shape)
            levels.append(
                raw.reshape(batch, self.per_cell, self.per_box, rows, columns).permute(0, 1, 3, 4, 2)
            )
        return levels

    def forward(self, images: Tensor) -> Tensor:
        """Batch x boxes x (cx, cy, w, h, objectness, classes), decoded."""
        decoded = []
        for level, stride, anchors in zip(self.logits(images), self.strides, self.anchors_px, strict=True):
            batch, _, rows, columns, _ = map(int, level.shape)
            cells = torch.from_numpy(
                np.stack(np.meshgrid(range(columns), range(rows)), -1).astype(np.float32)
            )
            shift, size, scores = level.sigmoid().split((2, 2, self.per_box - 4), 4)
            centre, size = (
                (shift * 2 + (cells - 0.5)) * stride,
                (size * 2) ** 2 * anchors.view(1, -1, 1, 1, 2),
            )
            decoded.append(torch.cat([centre, size, scores], 4).reshape(batch, -1, self.per_box))
        return torch.cat(decoded, 1)


def crop(scene: Scene, side: int, rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """A zoomed, mirrored, relit RGB square, and its rows of (class, x1, y1, x2, y2).

    A square may hang over the edge of the frame, as a letterbox does.
    """
    picture, truth = scene
    zoom = INPUT_SIDE / SIZE[1] * math.exp(rng.uniform(*np.log(ZOOMS)))
    span, gain = side / zoom, zoom * rng.choice((-1, 1), 2)
    centre = rng.uniform(0.3 * span, np.array(SIZE[::-1]) - 0.3 * span)
    shift = side / 2 - gain * centre
    between_centres = np.column_stack([np.diag(gain), shift + (gain - 1) / 2])
    square = cv2.warpAffine(picture, between_centres, (side, side), borderValue=(PAD,) * 3)
    square = cv2.convertScaleAbs(cv2.cvtColor(square, cv2.COLOR_BGR2RGB), alpha=rng.uniform(0.85, 1.15))
    if rng.random() < 0.25:
        square = cv2.GaussianBlur(square, (3, 3), rng.uniform(0.4, 0.9))
    corners = np.sort(truth.xyxy.reshape(-1, 2, 2) * gain + shift, axis=1).clip(0, side)
    showing = (corners[:, 1] - corners[:, 0]).min(axis=1) >= 2
    return square, np.column_stack([truth.class_id, corners.reshape(-1, 4)])[showing]


def make_batch(scenes: Sequence[Scene], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Images of one random size, and rows of (image, class, x1, y1, x2, y2)."""
    side = int(rng.choice(CROP_SIDES))
    squares, labels = zip(
        *(crop(scenes[at], side, rng) for at in rng.choice(len(scenes), BATCH)), strict=True
    )
    truth = np.vstack([np.insert(rows, 0, image, axis=1) for image, rows in enumerate(labels)])
    return torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255, torch.from_numpy(truth).float()


def overlaps(centre: Tensor, size: Tensor, true_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """IoU, and the distance between centres over the enclosing box's diagonal, squared (DIoU's penalty)."""
    low, high, true_low, true_high = centre - size / 2, centre + size / 2, true_xyxy[:, :2], true_xyxy[:, 2:]
    shared = (high.minimum(true_high) - low.maximum(true_low)).clamp(min=0).prod(1)
    iou = shared / (size.prod(1) + (true_high - true_low).prod(1) - shared)
    diagonal = (high.maximum(true_high) - low.minimum(true_low)).square().sum(1)
    return iou, (centre - (true_low + true_high) / 2).square().sum(1) / diagonal


def level_loss(logits: Tensor, truth: Tensor, stride: int, anchors_px: Tensor) -> Tensor:
    """An object trains every anchor within 3.5 times its size, in its cell and the two nearest beside it."""
    ratio = (truth[:, 4:] - truth[:, 2:4])[:, None] / anchors_px
    objects, anchors = torch.nonzero(ratio.maximum(1 / ratio).amax(2) < 3.5, as_tuple=True)
    truth, anchors = truth[objects].repeat(3, 1), anchors.repeat(3)
    position = (truth[:, 2:4] + truth[:, 4:]) / (2 * stride)
    sideways = torch.tensor([[0, 0], [1, 0], [0, 1]]).repeat_interleave(len(objects), 0)
    cells = (position.floor() + sideways * torch.where(position % 1 < 0.5, -1, 1)).long()
    on_grid = ((cells >= 0) & (cells < logits.shape[2])).all(1)
    truth, anchors, cells = truth[on_grid], anchors[on_grid], cells[on_grid]

    chosen = (truth[:, 0].long(), anchors, cells[:, 1], cells[:, 0])
    picked = logits[chosen]
    doubled = picked[:, :4].sigmoid() * 2
    centre, size = (cells + doubled[:, :2] - 0.5) * stride, doubled[:, 2:] ** 2 * anchors_px[anchors]
    iou, distance = overlaps(centre, size, truth[:, 2:])
    objectness = torch.zeros(logits.shape[:4]).index_put_(chosen, iou.detach())
    classes = functional.one_hot(truth[:, 1].long(), len(NAMES)).float()
    return (
        2 * (1 - iou + distance).sum()
        + functional.binary_cross_entropy_with_logits(logits[..., 4], objectness, reduction="sum")
        + functional.binary_cross_entropy_with_logits(picked[:, 5:], classes, reduction="sum") / 2
    )


def train(network: Network, scenes: Sequence[Scene], steps: int) -> None:
    rng = np.random.default_rng(0)
    network.to(memory_format=torch.channels_last).train()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, steps, pct_start=0.08)
    recent = []
    for step in range(1, steps + 1):
        images, truth = make_batch(scenes, rng)
        with torch.autocast("cpu", torch.bfloat16):
            levels = network.logits(images)
        by_level = zip(levels, network.strides, network.anchors_px, strict=True)
        loss = sum(level_loss(logits.float(), truth, *level) for logits, *level in by_level) / max(
            len(truth), 1
        )
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimiser.step()
        schedule.step()
        recent.append(loss.item())
        if step % 100 == 0:
            print(
                f"step {step}: loss {np.mean(recent[-100:]):.2f}, {time.process_time():.0f} CPU s", flush=True
            )


def export(network: Network, path: Path) -> None:
    example = torch.zeros(1, 3, INPUT_SIDE, INPUT_SIDE)
    network.to(memory_format=torch.contiguous_format).eval()
    warnings.simplefilter("ignore", torch.jit.TracerWarning)  # it warns of constant shapes, which we want
    names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(network, (example,), path, opset_version=17, dynamo=False, **names)
    model = onnx.load(path)
    metadata = {"stride": str(network.strides[-1]), "names": str(dict(enumerate(NAMES))), "license": "MIT"}
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--out", type=Path, default=ASSETS / "demo.onnx")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    torch.manual_seed(0)

    scenes = [(frame.planes[0], truth) for seed in TRAINING_SEEDS for frame, truth in scene_frames(seed, 1)]
    architecture = read_architecture(ASSETS / "demo.yaml")
    boxes = np.vstack([truth.xyxy for _, truth in scenes]) * (INPUT_SIDE / SIZE[1])
    levels = len(architecture.strides)
    anchors = cluster(boxes[:, 2:] - boxes[:, :2], levels * architecture.anchors_per_cell, 0).round()
    print("anchors:", anchors.tolist())
    network = Network(architecture, torch.tensor(anchors, dtype=torch.float32).view(levels, -1, 2))
    train(network, scenes, options.steps)
    export(network, options.out)
    print(f"{options.out}: {options.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
