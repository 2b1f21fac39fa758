"""The results of calls, parsed from the API's JSON, which omits zero values and has paths in base64."""

from __future__ import annotations

import base64
import os
import stat
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Any

Message = dict[str, Any]


def _path(encoded: str) -> str:
    return os.fsdecode(base64.b64decode(encoded))


def _time(text: str) -> datetime:
    seconds, _, fraction = text.removesuffix("Z").partition(".")
    whole = datetime.fromisoformat(seconds).replace(tzinfo=timezone.utc)
    return whole + timedelta(microseconds=int(fraction.ljust(6, "0")[:6]))


def _optional_time(m: Message, key: str) -> datetime | None:
    return _time(m[key]) if key in m else None


@dataclass(frozen=True)
class DiskInfo:
    name: str
    kind: str
    """Either "files" or "block"."""
    created: datetime
    size: int
    used: int
    origin: str | None
    last_good: str | None
    labels: dict[str, str]
    expires: datetime | None
    in_bucket: bool

    @classmethod
    def _read(cls, m: Message) -> DiskInfo:
        return cls(
            m["name"],
            m["kind"],
            _time(m["created"]),
            int(m.get("size", 0)),
            int(m.get("used", 0)),
            m.get("origin"),
            m.get("lastGood"),
            m.get("labels", {}),
            _optional_time(m, "expires"),
            m.get("inBucket", False),
        )


@dataclass(frozen=True)
class CheckpointInfo:
    created: datetime
    message: str
    good: bool
    automatic: bool
    parent: str | None
    labels: dict[str, str]
    expires: datetime | None
    in_bucket: bool

    @classmethod
    def _read(cls, m: Message) -> CheckpointInfo:
        return cls(
            _time(m["created"]),
            m.get("message", ""),
            m.get("good", False),
            m.get("automatic", False),
            m.get("parent"),
            m.get("labels", {}),
            _optional_time(m, "expires"),
            m.get("inBucket", False),
        )


@dataclass(frozen=True)
class Deleted:
    """A disk or a checkpoint that can be restored. `id` distinguishes it from others with the same ref."""

    ref: str
    id: int
    deleted: datetime
    restorable_until: datetime
    info: DiskInfo | CheckpointInfo

    @classmethod
    def _read(cls, m: Message) -> Deleted:
        info: DiskInfo | CheckpointInfo
        if checkpoint := m.get("checkpoint"):
            ref, info = f"{checkpoint['disk']}@{checkpoint['name']}", CheckpointInfo._read(checkpoint)
        else:
            ref, info = m["disk"]["name"], DiskInfo._read(m["disk"])
        deletion = m["deletion"]
        return cls(ref, int(deletion["id"]), _time(deletion["deleted"]), _time(deletion["restorableUntil"]), info)


@dataclass(frozen=True)
class Try:
    """An attempt, or a `coppice try`. `before` and `after` are refs of checkpoints."""

    command: str
    began_at: datetime
    before: str | None
    outcome: str | None
    detail: str
    ended_at: datetime | None
    rolled_back: bool
    after: str | None

    @classmethod
    def _read(cls, m: Message) -> Try:
        return cls(
            m.get("command", ""),
            _time(m["beganAt"]),
            m.get("before"),
            m.get("outcome"),
            m.get("detail", ""),
            _optional_time(m, "endedAt"),
            m.get("rolledBack", False),
            m.get("after"),
        )


def _optional_try(m: Message, key: str) -> Try | None:
    return Try._read(m[key]) if key in m else None


@dataclass(frozen=True)
class LastSession:
    ended: str
    """One of "clean", "interrupted", "crash", "fenced", "restored" and "none"."""
    holder: str
    ended_at: datetime | None
    survived_until: datetime | None
    later_writes_may_be_lost: bool
    open_for_write: list[str]
    more_open_for_write: bool
    interrupted_try: Try | None

    @classmethod
    def _read(cls, m: Message) -> LastSession:
        return cls(
            m["ended"],
            m.get("holder", ""),
            _optional_time(m, "endedAt"),
            _optional_time(m, "survivedUntil"),
            m.get("laterWritesMayBeLost", False),
            [_path(path) for path in m.get("openForWrite", [])],
            m.get("moreOpenForWrite", False),
            _optional_try(m, "interruptedTry"),
        )


@dataclass(frozen=True)
class Tally:
    """Counts of changed paths. If `partial` is set, there may be more."""

    added: int
    removed: int
    modified: int
    renamed: int
    bytes: int
    partial: bool

    @classmethod
    def _read(cls, m: Message) -> Tally:
        added, removed, modified, renamed, size = (
            int(m.get(key, 0)) for key in ("added", "removed", "modified", "renamed", "bytes")
        )
        return cls(added, removed, modified, renamed, size, m.get("partial", False))


@dataclass(frozen=True)
class UnfinishedInstall:
    """An install by pip, npm or dpkg that was cut off, or is still going on. `sign` is what shows that."""

    manager: str
    dir: str
    sign: str


@dataclass(frozen=True)
class Status:
    """A disk's resume report."""

    disk: DiskInfo
    last_session: LastSession
    last_good: str | None
    since_good: Tally | None
    running_try: Try | None
    last_try: Try | None
    fault: str | None
    unfinished_installs: list[UnfinishedInstall]
    standing_copies: list[StandingCopy]

    @classmethod
    def _read(cls, m: Message) -> Status:
        disk, report = DiskInfo._read(m["disk"]), m["report"]
        return cls(
            disk,
            LastSession._read(report["lastSession"]),
            disk.last_good,
            Tally._read(report["sinceGood"]) if "sinceGood" in report else None,
            _optional_try(report, "runningTry"),
            _optional_try(report, "lastTry"),
            m.get("fault"),
            [UnfinishedInstall(u["manager"], _path(u["dir"]), u["sign"]) for u in report.get("unfinishedInstalls", [])],
            [StandingCopy._read(copy) for copy in m.get("standingCopies", [])],
        )


@dataclass(frozen=True)
class Change:
    path: str
    change: str
    """One of "added", "removed", "modified" and "renamed"."""
    old_path: str | None
    type: str
    differs: list[str]
    old_size: int
    size: int
    binary: bool
    lines_added: int
    lines_removed: int
    patch: str
    combined: bool
    """In a merge, true for a file that has the changes of both sides."""

    @classmethod
    def _read(cls, m: Message) -> Change:
        return cls(
            _path(m["path"]),
            m["change"],
            _path(m["from"]) if "from" in m else None,
            m["type"],
            m.get("differs", []),
            int(m.get("oldSize", 0)),
            int(m.get("size", 0)),
            m.get("binary", False),
            m.get("linesAdded", 0),
            m.get("linesRemoved", 0),
            m.get("patch", ""),
            m.get("combined", False),
        )


@dataclass(frozen=True)
class PackageChange:
    """An installed package that differs. A version is None on the side that lacks the package."""

    manager: str
    name: str
    dir: str
    old_version: str | None
    version: str | None

    @classmethod
    def _read(cls, m: Message) -> PackageChange:
        return cls(m["manager"], m["name"], _path(m["dir"]), m.get("oldVersion"), m.get("version"))


@dataclass(frozen=True)
class DiffSummary:
    """A diff's counts by directory, and the packages that differ."""

    directories: dict[str, Tally]
    packages: list[PackageChange]

    @classmethod
    def _read(cls, m: Message) -> DiffSummary:
        directories = {_path(d["path"]): Tally._read(d["tally"]) for d in m.get("directories", [])}
        return cls(directories, [PackageChange._read(p) for p in m.get("packages", [])])


@dataclass(frozen=True)
class Event:
    """A change to a watched disk. A later watch can go on from its `cursor`."""

    path: str
    change: str
    old_path: str | None
    type: str
    cursor: str

    @classmethod
    def _read(cls, m: Message) -> Event:
        return cls(_path(m["path"]), m["change"], _path(m["from"]) if "from" in m else None, m["type"], m["cursor"])


@dataclass(frozen=True)
class Match:
    """A line that a search has found. Lines are counted from 1."""

    path: str
    line: int
    text: str

    @classmethod
    def _read(cls, m: Message) -> Match:
        return cls(_path(m["path"]), int(m["line"]), m.get("text", ""))


@dataclass(frozen=True)
class Range:
    offset: int
    length: int


@dataclass(frozen=True)
class Conflict:
    """A path, and what each side did to it."""

    path: str
    ours: str
    theirs: str
    why: str | None = None
    """Set if the paths alone do not explain the conflict."""
    resolution: str | None = None
    """One of "ours", "theirs" and "markers", unless the conflict has stopped the merge."""


@dataclass(frozen=True)
class Merge:
    """The result of a merge. If it changed the disk, rolling back to the checkpoint `saved` undoes it."""

    merged: bool
    base: str | None
    saved: str | None
    changes: list[Change]
    conflicts: list[Conflict]
    fast_forward: bool
    notes: list[str]
    """What else there is to know, such as where commits have been kept."""

    @classmethod
    def _read(cls, m: Message) -> Merge:
        folders = [""]
        for folder in m.get("folders", []):
            folders.append(folders[folder.get("parent", 0)] + _path(folder["name"]) + "/")

        def whole_path(item: Message) -> str:
            folder: int = item.get("folder", 0)
            return folders[folder] + _path(item["path"])

        def change(item: Message) -> Change:
            old_path = folders[item.get("fromFolder", 0)] + _path(item["from"]) if "from" in item else None
            return replace(Change._read(item), path=whole_path(item), old_path=old_path)

        def conflict(item: Message) -> Conflict:
            return Conflict(whole_path(item), item["ours"], item["theirs"], item.get("why"), item.get("resolution"))

        return cls(
            m.get("merged", False),
            m.get("base"),
            m.get("saved"),
            [change(item) for item in m.get("changes", [])],
            [conflict(item) for item in m.get("conflicts", [])],
            m.get("fastForward", False),
            m.get("notes", []),
        )


@dataclass(frozen=True)
class File:
    """An entry of a directory."""

    name: str
    mode: int
    size: int
    modified: datetime

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @classmethod
    def _read(cls, m: Message) -> File:
        return cls(_path(m["name"]), m["mode"], int(m.get("size", 0)), _time(m["modified"]))


@dataclass(frozen=True)
class PushProgress:
    sent_bytes: int
    sent_checkpoints: int
    total_checkpoints: int
    interruption: str | None
    """While the server is reconnecting, why the connection broke."""

    @classmethod
    def _read(cls, m: Message) -> PushProgress:
        sent, total = m.get("sentCheckpoints", 0), m.get("totalCheckpoints", 0)
        return cls(int(m.get("sentBytes", 0)), sent, total, m.get("interruption"))


@dataclass(frozen=True)
class Pushed:
    sent_bytes: int
    sent_checkpoints: int
    checkpoint: str
    """The source's ref of the newest state that was pushed."""
    name: str
    """The disk's name at the receiver."""
    left_out: int
    """Counts the older checkpoints that the receiver has had and removed, and so did not take again."""

    @classmethod
    def _read(cls, m: Message) -> Pushed:
        sent, left_out = m.get("sentCheckpoints", 0), m.get("leftOut", 0)
        return cls(int(m.get("sentBytes", 0)), sent, m["checkpoint"], m["name"], left_out)


@dataclass(frozen=True)
class StandingCopy:
    """A push that the server repeats. `tenant` and `name` are those at the receiver."""

    disk: str
    url: str
    tenant: str | None
    name: str
    every: timedelta
    copied: datetime | None
    """The receiver is known to have the disk as it was at this time."""
    lag: timedelta
    fault: str | None

    @classmethod
    def _read(cls, m: Message) -> StandingCopy:
        every, lag = (timedelta(seconds=float(m[key].removesuffix("s"))) for key in ("every", "lag"))
        copied = _optional_time(m, "copied")
        return cls(m["disk"], m["url"], m.get("tenant"), m["name"], every, copied, lag, m.get("fault"))
