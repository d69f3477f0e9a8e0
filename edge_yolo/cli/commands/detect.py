"""edge-yolo detect"""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edge_yolo.cli.options import DurationFlag, ForceFlag, JsonFlag, ModelArgument, ModelFlags
from edge_yolo.cli.output import Failures, counted, printable, progress_bar
from edge_yolo.core.errors import InputError
from edge_yolo.core.outputs import STDOUT, check_outputs

if TYPE_CHECKING:
    from edge_yolo.media.sources import Source
    from edge_yolo.service.exports.export import Export
    from edge_yolo.streaming.feeds import Feed
    from edge_yolo.streaming.result import Result


def command(
    model: ModelArgument,
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE",
            help="Images, folders, quoted globs, videos, demo://, or cameras: "
            "0, /dev/video0, csi://0, rtsp://, http://, gst://PIPELINE, demo://live.",
        ),
    ],
    flags: ModelFlags,
    json: JsonFlag = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Write annotated pictures and videos here.")
    ] = None,
    labels: Annotated[Path | None, Option(metavar="DIR", help="Write a YOLO data set here.")] = None,
    coco: Annotated[Path | None, Option(metavar="FILE", help="Write COCO annotations, with scores.")] = None,
    csv: Annotated[str | None, Option(metavar="FILE|-", help="Write a row for each detection.")] = None,
    crops: Annotated[
        Path | None, Option(metavar="DIR", help="Write a picture of each detection here.")
    ] = None,
    track: Annotated[bool, Option("--track", help="Give each object an id that follows it.")] = False,
    fps: Annotated[
        float | None, Option(metavar="N", help="Detect on only N frames a second of each source.")
    ] = None,
    motion: Annotated[
        bool, Option("--motion", help="Skip the network while the picture does not change.")
    ] = False,
    roi: Annotated[
        str | None,
        Option(metavar="L,T,R,B", help="Look only at this part of the picture, given in fractions."),
    ] = None,
    then: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL[:CLASSES]",
            help="Run this model too, on the crops of these classes. May be repeated.",
        ),
    ] = None,
    mqtt: Annotated[
        str | None, Option(metavar="URL", help="Publish to mqtt[s]://USER:PASSWORD@HOST[:PORT][/PREFIX].")
    ] = None,
    serve: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Show a live page, with /metrics and /healthz.")
    ] = None,
    duration: DurationFlag = None,
    force: ForceFlag = False,
) -> None:
    """Find objects in images, videos and cameras.

    With no output named, a terminal gets a list of what was found, and a pipe gets JSON lines.
    In a camera's or broker's URL, ${NAME} stands for that environment variable.
    """
    from edge_yolo.cli.running import run_to_end
    from edge_yolo.core.log import log
    from edge_yolo.media.cameras.camera import is_live
    from edge_yolo.media.sources import expand
    from edge_yolo.models.references import model_inputs
    from edge_yolo.service.document import Document, plain_keys
    from edge_yolo.service.pipeline import Pipeline
    from edge_yolo.service.sinks.sink import JsonSink, Sink
    from edge_yolo.streaming.camera_options import CameraOptions
    from edge_yolo.streaming.second_options import SecondOptions
    from edge_yolo.streaming.sources import FILES, FileFeed, feeds_of

    each: dict[str, object] = {"track": track, "fps": fps, "motion": motion, "roi": roi and roi.split(",")}
    each["then"] = list(map(SecondOptions.keys_of, then or ()))
    seconds = Document(each).convert(CameraOptions).then  # here, an error names the flag
    if coco == Path(STDOUT):
        raise InputError("--coco writes a file, with a folder of frames beside it. Name the file.")
    failures = Failures()
    files = expand([source for source in sources if not is_live(source)], failures)
    if not (usable := [*filter(is_live, sources), *files]):
        return failures.exit_if_any()
    feeds = feeds_of(usable, failures, duration)
    cameras = [feed for feed in feeds if feed.is_camera]
    inputs = model_inputs(model, flags.names, flags.spec) + [
        file for second in seconds for file in second.files
    ]
    exports = _exports(files, cameras, inputs, model, force, save, labels, coco, csv, crops)
    listed = not (json or save or mqtt or serve or exports)
    outputs = [output for export in exports for output in export.replaces]
    check_outputs([(json, "lines"), *outputs], [*inputs, *(file.name for file in files)], force)
    if json == csv == STDOUT:
        raise InputError("--json and --csv cannot both go to stdout. Name a file for one.")
    sinks: list[Sink] = [*exports]
    if listed and sys.stdout.isatty():
        sinks.append(
            JsonSink(STDOUT, line=_Listing({file.name for file in files if file.kind == "image"}).line)
        )
    elif json or listed:
        sinks.append(JsonSink(json or STDOUT))
    if save and cameras:
        from edge_yolo.service.sinks.video import VideoSink

        sinks.append(VideoSink(save, skipping=FILES))
    keys = {
        "model": model,
        # Labels come from the input that trainers and `eval` use.
        "detector": ({"fit": False} if labels or coco else {}) | flags.keywords(),
        "cameras": [{"name": feed.name, "source": "-", **each} for feed in feeds],
        "sinks": plain_keys({"mqtt": mqtt and {"url": mqtt}, "serve": serve and {"address": serve}}),
    }
    how = {"on_error": failures, "duration_s": duration, "feeds": feeds, "sinks": sinks}
    pipeline = Pipeline.open(Document(keys, blames=False), **how)
    counts = [found.frame_count for feed in feeds if isinstance(feed, FileFeed) for found in feed.outlines]
    total = None if None in counts else sum(filter(None, counts))
    # A bar would be torn apart by results on the same terminal.
    scrolling = sys.stdout.isatty() and (STDOUT in (json, csv) or listed)
    with pipeline, progress_bar("frames", shown=not scrolling and not cameras) as report:
        backend = pipeline.lanes[0].backend
        if (labels or coco or crops) and backend and backend.spec.head.classifier:
            flag = "--labels" if labels else "--coco" if coco else "--crops"
            raise InputError(
                f"{model} is a classifier, so it has no boxes for {flag}. Use --json, --csv or --save."
            )
        summary, frames, signalled = run_to_end(pipeline, lambda done: report(done, total), failures)
    if signalled and files:
        raise KeyboardInterrupt  # a signal is how cameras end, but it leaves files half done
    if frames:
        summary += f", saved in {printable(str(save))}" if save else ""
        summary += f"; {counted(failures.count, 'source')} failed" if failures.count else ""
        log.info("%s", summary)
    return failures.exit_if_any()


def _exports(
    files: list["Source"], cameras: list["Feed"], inputs: list[Path], model: str, force: bool,
    save: Path | None, labels: Path | None, coco: Path | None, csv: str | None, crops: Path | None,
) -> list["Export"]:  # fmt: skip
    if not (save or labels or coco or csv or crops):
        return []
    from edge_yolo.service.exports.copies import AnnotatedCopies
    from edge_yolo.service.exports.datasets import CocoFile, YoloDataSet
    from edge_yolo.service.exports.export import FrameNames
    from edge_yolo.service.exports.objects import Crops, Table

    names = FrameNames(files, [camera.name for camera in cameras])
    wanted = [
        AnnotatedCopies(save, files, inputs, force) if save and files else None,
        YoloDataSet(labels, names, model, force) if labels else None,
        CocoFile(coco, names, model) if coco else None,
        Table(csv) if csv else None,
        Crops(crops, names) if crops else None,
    ]
    return [export for export in wanted if export]


class _Listing:
    """For a person: a line for each image, and for each moment at which a video's contents change."""

    def __init__(self, stills: set[str]) -> None:
        self._stills = stills
        self._last: dict[str, Counter[str]] = {}

    def line(self, result: "Result") -> str | None:
        frame, counts = result.frame, Counter(_described(result))
        before, self._last[result.camera] = self._last.get(result.camera), counts
        if frame.index and counts == before:
            return None
        moment = "" if frame.source in self._stills else f" at {frame.time_s:.2f} s"
        found = ", ".join(f"{label} x{count}" for label, count in counts.most_common()) or "nothing"
        if classes := result.detections.classes:
            found = ", ".join(f"{each.label} {each.confidence:.2f}" for each in classes)
        return printable(f"{frame.source}{moment}: {found}")


def _described(result: "Result") -> list[str]:
    """Each object, with what second models made of it. For a classifier, its best class."""
    found = result.detections
    if found.classes:
        return [found.classes[0].label]
    seen = [
        sorted(
            {
                label
                for _, second in row
                for label in (*second.labels, *(each.label for each in second.classes or ()))
            }
        )
        for row in found.then or [()] * len(found)
    ]
    return [
        f"{label} ({', '.join(more)})" if more else label
        for label, more in zip(found.labels, seen, strict=True)
    ]
