"""The work behind `detect`: its arguments become feeds and sinks."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from edge_yolo.cli.options import ModelFlags, fitted_to_sources
from edge_yolo.cli.output import Failures, LineOutput, counted, printable, progress_bar, refuse_media_name
from edge_yolo.cli.session import Session
from edge_yolo.core.addresses import expanded
from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.core.outputs import STDOUT, refuse_overwriting
from edge_yolo.detector import Detector
from edge_yolo.media.cameras.camera import is_live
from edge_yolo.media.sources import expand, frames, outline
from edge_yolo.models.references import model_inputs
from edge_yolo.service.page.access import Access
from edge_yolo.service.sinks.sink import CopySink, LineSink
from edge_yolo.streaming.camera_feed import camera_feeds
from edge_yolo.streaming.feeds import Feed, RecordedFeed
from edge_yolo.streaming.result import Report
from edge_yolo.streaming.scheduler import Lane
from edge_yolo.streaming.tracking import Tracker

_FILES = "files"  # the feed that reads all recorded sources, one after another


class DetectRun:
    def __init__(self, model: str, given: Sequence[str], flags: ModelFlags, duration_s: float | None) -> None:
        self.failures = Failures()
        self._model, self._flags, self._duration_s = model, flags, duration_s
        self._cameras = camera_feeds(filter(is_live, given), self.failures)
        self._files = expand([source for source in given if not is_live(source)], self.failures)
        self._inputs = model_inputs(model, flags.names, flags.spec)

    def detect(
        self, json: str | None, save: Path | None, mqtt: str | None, serve: str | None, track: bool
    ) -> None:
        feeds: list[Feed] = [*self._cameras]
        if self._files:
            feeds.append(RecordedFeed(frames(self._files, self.failures, self._duration_s), _FILES))
        if not feeds:
            return
        trackers = [Tracker() if track else None for _ in feeds]
        with ExitStack() as stack:
            session, by_default = Session(stack), not (json or save or mqtt or serve)
            self._open_network_sinks(session, mqtt, serve)
            self._open_lines(session, json, by_default)
            if save:
                self._open_pictures(session, save)
            outlines = [outline(source, self._duration_s) for source in self._files]
            sizes = [found.size for found in outlines if found.frame_count != 0]
            sizes += [feed.camera.size for feed in self._cameras]
            keywords = fitted_to_sources(self._flags.keywords(), sizes)
            detector = stack.enter_context(Detector(self._model, **keywords))
            counts = [found.frame_count for found in outlines]
            total = None if None in counts else sum(filter(None, counts))
            # A bar would be torn apart by results on the same terminal.
            scrolling = sys.stdout.isatty() and (json == STDOUT or by_default)
            report = stack.enter_context(progress_bar("frames", shown=not scrolling and not self._cameras))
            lanes = [
                Lane(feed, detector.settings, tracker) for feed, tracker in zip(feeds, trackers, strict=True)
            ]
            summary = session.run(
                detector.scheduler(lanes), self._duration_s, lambda done: report(done, total)
            )
        self._conclude(session, summary, save)

    def _conclude(self, session: Session, summary: str, save: Path | None) -> None:
        if session.signalled and self._files:
            raise KeyboardInterrupt  # a signal is how cameras end, but it leaves files half done
        for feed in self._cameras:
            if not feed.captured and not session.signalled:
                self.failures(InputError(f"{feed.name}: no frame came: {feed.reason or 'no answer yet'}."))
        if session.frame_count:
            summary += f", saved in {printable(str(save))}" if save else ""
            summary += f"; {counted(self.failures.count, 'source')} failed" if self.failures.count else ""
            log.info("%s", summary)

    def _open_network_sinks(self, session: Session, mqtt: str | None, serve: str | None) -> None:
        if mqtt:
            from edge_yolo.service.sinks.mqtt import Broker, MqttSink

            session.add(MqttSink(Broker.parse(expanded(mqtt))))
        if serve:
            session.serve(Access.parse(serve), self._model)

    def _open_lines(self, session: Session, json: str | None, by_default: bool) -> None:
        refuse_overwriting([json], [*self._inputs, *(source.name for source in self._files)])
        refuse_media_name("--json", json, "FILE.jsonl or --json -")
        if json or by_default:
            lines = session.stack.enter_context(closing(LineOutput(json or STDOUT)))
            if by_default and sys.stdout.isatty():
                stills = {source.name for source in self._files if source.kind == "image"}
                session.add(LineSink("the terminal", lines.write, _Listing(stills).line))
            else:
                session.add(LineSink("JSON", lines.write))

    def _open_pictures(self, session: Session, folder: Path) -> None:
        if self._files:
            from edge_yolo.media.saving import AnnotatedCopies

            copies = AnnotatedCopies(folder, self._files, self._inputs)
            session.add(CopySink(_FILES, copies.add, copies.close))
        if self._cameras:
            from edge_yolo.service.sinks.video import VideoSink

            session.add(VideoSink(folder, [feed.name for feed in self._cameras]))


class _Listing:
    """For a person: a line for each image, and for each moment at which a video's contents change."""

    def __init__(self, stills: set[str]) -> None:
        self._stills = stills
        self._last: dict[str, Counter[str]] = {}

    def line(self, report: Report) -> str | None:
        frame, counts = report.result.frame, Counter(report.result.detections.labels)
        before, self._last[report.camera] = self._last.get(report.camera), counts
        if frame.index and counts == before:
            return None
        moment = "" if frame.source in self._stills else f" at {frame.time_s:.2f} s"
        found = ", ".join(f"{label} x{count}" for label, count in counts.most_common()) or "nothing"
        return printable(f"{frame.source}{moment}: {found}")
