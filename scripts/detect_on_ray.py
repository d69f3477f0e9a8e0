"""Detect in recorded footage on Ray, with one actor for each GPU, and write JSON lines for each source.

Every node needs edge-yolo, and must see the model, the footage and the output folder at the same paths.
A source whose output exists is skipped, so a run that was cut short can be started again.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from edge_yolo import Detector, EdgeYoloError
from edge_yolo.core.files import replacing
from edge_yolo.media.sources import expand


class Worker:
    def __init__(self, detector: Detector) -> None:
        self._detector = detector  # unpickled here, so it has opened this actor's own GPU

    def detect(self, source: Path, output: Path) -> str | None:
        """What went wrong, if anything did."""
        try:
            with replacing(output) as scratch, scratch.open("w", encoding="utf-8") as lines:
                for result in self._detector.stream(source):
                    print(result.to_json(), file=lines)
        except EdgeYoloError as error:
            return str(error)
        return None


def output_for(source: Path, folder: Path) -> Path:
    """Many folders hold a clip of the same name."""
    return folder / f"{source.stem[:50]}-{hashlib.sha256(bytes(source)).hexdigest()[:8]}.jsonl"


def start_ray(address: str | None) -> ModuleType:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not address:
        # Read on import. Despite its name, it is what keeps Ray's ports on loopback on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    # Even with reporting off, Ray's API server asks cloud metadata addresses where it is, and tells Ray's
    # makers that reporting is off. No option leaves it out, and nothing here needs it.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(address or "local", include_dashboard=False)
    return ray


def main(arguments: argparse.Namespace) -> list[str]:
    sources = dict.fromkeys(Path(source.name).resolve() for source in expand(arguments.sources))
    jobs = [
        (source, output)
        for source in sources
        if not (output := output_for(source, arguments.out.resolve())).exists()
    ]
    detector = Detector(arguments.model, conf=arguments.conf)
    detector.close()  # this process only checks the model, and leaves its GPU to an actor
    ray = start_ray(arguments.address)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = [
        ray.remote(num_gpus=min(gpus, 1))(Worker).remote(detector) for _ in range(gpus or len(ray.nodes()))
    ]
    return list(
        filter(
            None,
            ray.util.ActorPool(workers).map_unordered(lambda worker, job: worker.detect.remote(*job), jobs),
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sources", nargs="+", help="videos, images, folders or quoted globs")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--conf", type=float)
    parser.add_argument("--address", help="of a running cluster; without it, Ray is started on loopback")
    try:
        failures = main(parser.parse_args())
    except EdgeYoloError as error:
        failures = [str(error)]
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    sys.exit(2 if failures else 0)
