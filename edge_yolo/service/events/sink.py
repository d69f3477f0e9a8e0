"""The `events` sink. Events, snapshots and clips each have a thread, so that none waits for another."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import write_whole
from edge_yolo.media.images import encode_image
from edge_yolo.service.config import ClipConfig, EventsConfig
from edge_yolo.service.events.attachments import ClipMaker, EventFiles, file_name
from edge_yolo.service.events.database import EventReader, Record
from edge_yolo.service.events.journal import EventJournal
from edge_yolo.service.retention import Limits
from edge_yolo.service.sinks.sink import VIDEO_FINISH_S, Outlet, Sink, Site
from edge_yolo.streaming.result import Result

_SNAPSHOT_BACKLOG = 16
_ROWS_SHARE, _MIN_ROWS_BYTES = 0.1, 10e6  # of max_gb, which the events themselves may take
_RETRY_S = 1.0
_MAX_HIDDEN = 32  # each may hold a frame
_SAVING, _TIDYING = "saving", "tidying"  # keys of Health


class _Visits:
    """An object that vanishes in a zone left it at its last sighting, which is known only later."""

    def __init__(self) -> None:
        self._inside: dict[tuple[int, str], Result] = {}  # by track and zone, least lately seen first

    def moment_of(self, event: Record, result: Result) -> Result | None:
        if event["frame"] == result.frame.index:
            return result
        return self._inside.get((event["tracker_id"], event["zone"]))

    def note(self, result: Result) -> None:
        for event in result.events:
            if event["type"] == "enter":
                self._inside[event["tracker_id"], event["zone"]] = result
            elif event["type"] == "exit":
                self._inside.pop((event["tracker_id"], event["zone"]), None)
        if self._inside and result.detections.tracker_id is not None:
            seen = set(result.detections.tracker_id.tolist())
            hidden = [(visit, at) for visit, at in self._inside.items() if visit[0] not in seen]
            self._inside = dict(hidden[-_MAX_HIDDEN:]) | {at: result for at in self._inside if at[0] in seen}


class EventSink(Sink):
    def __init__(self, config: EventsConfig) -> None:
        self._config, self._folder = config, Path(config.folder)
        size_bytes = config.max_gb and config.max_gb * 1e9
        self._row_limits = Limits(
            days=config.keep_days, size_bytes=size_bytes and max(size_bytes * _ROWS_SHARE, _MIN_ROWS_BYTES)
        )
        self._files = EventFiles(
            self._folder,
            Limits(days=config.keep_days, size_bytes=size_bytes and size_bytes * (1 - _ROWS_SHARE)),
        )
        # Its items only wake it: the events wait in the journal, until they have been saved.
        self._saver: Outlet[None] = Outlet(
            "events", lambda _: self._save(), 2, self._save_last, VIDEO_FINISH_S, idle=self._save
        )
        self._snapshots: Outlet[tuple[str, Result]] = Outlet(
            "event snapshots", self._write_snapshot, _SNAPSHOT_BACKLOG, grace_s=VIDEO_FINISH_S
        )
        clip = ClipConfig() if config.clip is True else config.clip
        self._clips = ClipMaker(self._files, clip) if clip else None
        self.outlets = [
            self._saver,
            *([self._snapshots] if config.snapshot else []),
            *(self._clips.outlets if self._clips else []),
        ]
        self._visits: dict[str, _Visits] = {}  # of each camera that has zones or lines
        self._retry_s, self._tidied_s = 0.0, float("inf")  # nothing is deleted before MQTT has asked for it

    def open(self, stopping: threading.Event) -> None:
        self._journal = EventJournal(self._folder, self._config.reset_time, self._row_limits)
        super().open(stopping)

    def offer(self, site: Site) -> Site:
        return site._replace(events=EventReader(self._folder), outbox=self._journal)

    def watch(self, site: Site) -> None:
        self._plain_names, self._tidied_s = site.plain_names, time.monotonic()
        counting = {name for name, camera in site.cameras.items() if camera.zones or camera.lines}
        self._visits = {name: self._visits.get(name) or _Visits() for name in counting}
        if self._clips:
            self._clips.watch([feed for feed in site.feeds if feed.name in counting])

    def amend(self, result: Result) -> Result:
        """Events gain their files' names, and lines the stored totals."""
        if (visits := self._visits.get(result.camera)) is None:
            return result
        now, events, records = time.time(), list[Any](), []
        moments: dict[int, tuple[str, Result]] = {}  # a frame's events share its snapshot
        for event, record in zip(result.events, result.dated_events(), strict=True):
            record["timestamp"] = record["timestamp"] or round(now, 3)  # a video file has no date
            moment, files = visits.moment_of(record, result), {}
            plain_name = self._plain_names[result.camera]
            if self._config.snapshot and moment:
                name = file_name("snapshots", plain_name, record)
                files["snapshot"] = moments.setdefault(moment.frame.index, (name, moment))[0]
            if self._clips:
                name = file_name("clips", plain_name, record)
                files["clip"] = self._clips.clip_for(moment or result, record["time_s"], name)
            events.append({**event, **files})
            records.append(record | files)
        lines = self._journal.record(result.camera, records, result.lines, now)
        amended = replace(result, events=events, lines=lines)
        if records and self._saver.pending < 2:
            self._saver.put(None, lambda: True)
        for name, moment in moments.values():
            self._snapshots.put((name, amended if moment is result else moment), lambda: not result.live)
        visits.note(amended)
        return amended

    def add(self, result: Result) -> None:
        if self._clips:
            self._clips.add(result)

    def close(self) -> None:
        with suppress(InputError):  # the next start tries again, and reports it
            self._files.tidy()
        self._files.close()
        self._journal.close()

    def _write_snapshot(self, item: tuple[str, Result]) -> None:
        name, result = item
        self._files.write(name, lambda path: write_whole(path, encode_image(result.draw(), ".jpg")))

    def _save(self) -> None:
        self._saver.dropped = self._journal.dropped
        if time.monotonic() < self._retry_s:
            return
        try:
            self._journal.save()
        except InputError as error:
            self._retry_s = time.monotonic() + _RETRY_S
            self._saver.health.fail(str(error), _SAVING)
        else:
            self._saver.health.recover(_SAVING)
        self._tidy()

    def _tidy(self) -> None:
        if time.monotonic() - self._tidied_s < _RETRY_S:
            return
        self._tidied_s = time.monotonic()
        try:
            self._files.tidy()
            self._journal.tidy()
        except InputError as error:
            self._saver.health.fail(str(error), _TIDYING)
        else:
            self._saver.health.recover(_TIDYING)

    def _save_last(self) -> None:
        self._retry_s = 0.0
        self._save()
        self._saver.dropped += self._journal.unsaved
