"""Disks and checkpoints. Each object is a handle, whose methods call the server and cache nothing."""

from __future__ import annotations

import base64
import io
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ._durations import Seconds, _duration
from ._errors import AttemptLostError, CoppiceError, MergeConflictError, NotFoundError, UnavailableError
from ._push import Receiver
from ._results import (
    Change,
    CheckpointInfo,
    DiffSummary,
    Event,
    File,
    Match,
    Merge,
    Message,
    Pushed,
    PushProgress,
    Range,
    Status,
    Try,
)
from ._transport import Stream, Transport

FilePath = str | os.PathLike[str]

_CHUNK_BYTES = 1 << 20


def marks(labels: Mapping[str, str] | None, ttl: Seconds | None) -> Message:
    texts = {key: str(value) for key, value in (labels or {}).items()}
    return {"labels": texts} | ({} if ttl is None else {"ttl": _duration(ttl)})


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encoded_paths(paths: FilePath | Iterable[FilePath]) -> list[str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [_encoded(os.fsencode(path)) for path in listed]


def _remaining_bytes(source: BinaryIO) -> int:
    """Returns how much is left to read of bytes or a plain file, and zero if only reading could tell."""
    is_file = isinstance(source, io.BufferedReader) and isinstance(source.raw, io.FileIO)
    if is_file and source.seekable():
        return max(0, os.fstat(source.fileno()).st_size - source.tell())
    if not isinstance(source, io.BytesIO):
        return 0
    start = source.tell()
    end = source.seek(0, io.SEEK_END)
    source.seek(start)
    return max(0, end - start)


def _text(text: str) -> str:
    return text.encode(errors="replace").decode()


class State:
    """What disks and checkpoints have in common. `ref` is DISK or DISK@CHECKPOINT."""

    def __init__(self, transport: Transport, ref: str) -> None:
        self._transport, self.ref = transport, ref

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.ref}>"

    def __str__(self) -> str:
        return self.ref

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and (other._transport, other.ref) == (self._transport, self.ref)

    def __hash__(self) -> int:
        return hash(self.ref)

    def _call(self, method: str, request: Message) -> Message:
        return self._transport.call(method, request)

    def _stream(self, method: str, requests: Iterable[Message]) -> Iterator[Message]:
        with closing(self._transport.stream(method, requests)) as stream:
            yield from stream

    def _at(self, path: FilePath) -> list[Message]:
        return [{"ref": self.ref, "path": _encoded(os.fsencode(path))}]

    def read_chunks(self, path: FilePath) -> Iterator[bytes]:
        """Yields a file's content in chunks, as it was when the first chunk was requested."""
        for message in self._stream("FileService/ReadFile", self._at(path)):
            yield base64.b64decode(message["data"])

    def read_bytes(self, path: FilePath) -> bytes:
        return b"".join(self.read_chunks(path))

    def read_text(self, path: FilePath, encoding: str = "utf-8") -> str:
        return self.read_bytes(path).decode(encoding)

    def files(self, path: FilePath = "") -> list[File]:
        """Lists a directory, in order of name."""
        messages = self._stream("FileService/ListFiles", self._at(path))
        return sorted((File._read(file) for m in messages for file in m["files"]), key=lambda file: file.name)

    def search(self, pattern: str, path: FilePath = "", *, glob: str = "", all: bool = False) -> Iterator[Match]:
        """Yields the lines of text files that match a regular expression, in RE2's syntax.

        Unless `all` is set, it skips .git, ignored files, installed packages and caches.
        """
        request = self._at(path)[0] | {"pattern": pattern, "glob": glob, "all": all}
        while True:
            page = self._transport.call("FileService/SearchFiles", request)
            yield from map(Match._read, page.get("matches", []))
            if "nextCursor" not in page:
                return
            request["cursor"] = page["nextCursor"]

    def run(
        self,
        args: Sequence[FilePath],
        *,
        at: FilePath | None = None,
        env: Mapping[str, str] | None = None,
        check: bool = False,
        **options: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """Runs a command in a directory where it alone sees this state, with the `coppice` program on the PATH.

        `at` defaults to the path at which the disk's origin is, or last was, mounted. The other arguments are those
        of `subprocess.run`.
        """
        if isinstance(args, str):
            raise TypeError("args is a list, such as ['sh', '-c', 'make test']")
        command = ["coppice", "run", self.ref, *([] if at is None else ["--at", at]), "--", *args]
        variables = {**(os.environ if env is None else env), **self._environment()}
        return subprocess.run(command, env=variables, check=check, **options)

    def _environment(self) -> dict[str, str]:
        return self._transport.environment()

    def _diff(self, to: State | str, **options: object) -> Iterator[Message]:
        return self._stream("DiskService/Diff", [{"from": self.ref, "to": str(to), **options}])

    def summarize(self, to: State | str, *, depth: int = 1) -> DiffSummary:
        """Counts the changes from this state to another by directory, and names the packages that differ."""
        *_, last = self._diff(to, byDirectory=depth)
        return DiffSummary._read(last)

    def diff(
        self,
        to: State | str,
        *,
        paths: FilePath | Iterable[FilePath] = (),
        gitignore: bool = False,
        stat: bool = False,
        patch: bool = False,
    ) -> list[Change]:
        """Lists what changed from this state to another, or only at and under `paths`.

        `gitignore` leaves out .git and what git ignores. `stat` counts lines, and `patch` adds a patch.
        """
        changes = []
        for part in self._diff(to, paths=_encoded_paths(paths), gitignore=gitignore, stat=stat, patch=patch):
            if part.get("kind") == "block":
                raise CoppiceError(f"{self.ref} is a block disk, which has no paths; use changed_ranges")
            changes += [Change._read(change) for change in part.get("changes", [])]
        return changes

    def changed_ranges(self, to: State | str) -> list[Range]:
        """Lists the byte ranges that were written from this state of a block disk to another."""
        ranges = []
        for part in self._diff(to):
            if part.get("kind") == "files":
                raise CoppiceError(f"{self.ref} is a files disk; use diff")
            ranges += [Range(int(r.get("offset", 0)), int(r["length"])) for r in part.get("ranges", [])]
        return ranges

    def _branch(self, request: Message) -> list[Disk]:
        made = self._call("DiskService/CreateBranch", {"source": self.ref, **request})
        return [Disk(self._transport, disk["name"]) for disk in made["disks"]]

    def branch(self, name: str, *, labels: Mapping[str, str] | None = None, ttl: Seconds | None = None) -> Disk:
        """Makes a disk that starts as this state."""
        return self._branch({"name": name, **marks(labels, ttl)})[0]

    def branches(
        self, name: str, count: int, *, labels: Mapping[str, str] | None = None, ttl: Seconds | None = None
    ) -> list[Disk]:
        """Makes the branches NAME-1 to NAME-COUNT, either all of them or none."""
        return self._branch({"name": name, "count": count, **marks(labels, ttl)}) if count else []

    def set(
        self, *, labels: Mapping[str, str] | None = None, unlabel: Iterable[str] = (), ttl: Seconds | None = None
    ) -> None:
        """Adds and removes labels, and sets the time to live, counted from now. A `ttl` of 0 means no expiry."""
        removed = [unlabel] if isinstance(unlabel, str) else list(unlabel)
        self._call("DiskService/Update", {"ref": self.ref, "removeLabels": removed, **marks(labels, ttl)})

    @contextmanager
    def mounted(self, at: FilePath) -> Iterator[Path]:
        """Mounts this state on the server's machine during a `with` block. Only an administrator may do so."""
        folder = Path(at).absolute()
        self._call("NodeService/Mount", {"mount": {"ref": self.ref, "dir": str(folder)}})
        try:
            yield folder
        finally:
            self._transport.call("NodeService/Unmount", {"dir": str(folder)})

    def push(
        self,
        to: Receiver | str,
        *,
        name: str = "",
        force: bool = False,
        every: Seconds | None = None,
        progress: Callable[[PushProgress], object] | None = None,
    ) -> Pushed:
        """Copies this checkpoint, or this disk with its history, to another server, where it is called `name`.

        It sends only what the receiver lacks. With `every`, the server then goes on pushing the disk at that interval.
        """
        receiver = Receiver(to) if isinstance(to, str) else to
        request = {"ref": self.ref, "to": receiver._message(), "name": name, "force": force}
        if every is not None:
            request["every"] = _duration(every)
        for message in self._stream("PushService/Push", [request]):
            if "result" in message:
                return Pushed._read(message["result"])
            if progress is not None:
                progress(PushProgress._read(message["progress"]))
        raise UnavailableError("the push ended with no result", "unavailable")

    def delete(self, *, force: bool = False, purge: bool = False) -> None:
        """Deletes this checkpoint, or this disk with its checkpoints. Branches are not affected.

        `Client.restore` undoes that for a day, unless `purge` is set.
        """
        self._call("DiskService/Remove", {"ref": self.ref, "force": force} | ({"purge": True} if purge else {}))


class Checkpoint(State):
    """A state that never changes. `info` is as it was when this object was made."""

    def __init__(self, transport: Transport, message: Message) -> None:
        super().__init__(transport, f"{message['disk']}@{message['name']}")
        self.name: str = message["name"]
        self.info = CheckpointInfo._read(message)

    def mark_good(self, good: bool = True) -> None:
        updated = self._call("DiskService/Update", {"ref": self.ref, "good": good})
        self.info = CheckpointInfo._read(updated["checkpoint"])


@dataclass
class Attempt:
    """A `with` block whose changes are all kept or all undone. `result` is set once it has ended."""

    result: Try | None = None
    key: str = ""
    """The attempt's key. To make a subprocess part of the attempt, pass it this in COPPICE_TRY."""
    _good: bool = False

    def mark_good(self) -> None:
        """Asks for the result to be checkpointed and marked good, if the block succeeds."""
        self._good = True


class Disk(State):
    def __init__(self, transport: Transport, name: str) -> None:
        super().__init__(transport, name)
        self.name = name
        self._attempt: Stream | None = None
        self._attempt_key = ""

    def _require_attempt(self) -> None:
        if (attempt := self._attempt) is not None and attempt.has_news():
            raise AttemptLostError(f"the attempt on {self.name} was interrupted, and is rolled back", "aborted")

    def _call(self, method: str, request: Message) -> Message:
        self._require_attempt()
        with self._transport.within(self._attempt_key):
            return super()._call(method, request)

    def _environment(self) -> dict[str, str]:
        with self._transport.within(self._attempt_key):
            return super()._environment()

    @contextmanager
    def watch(self, *, cursor: str = "", since: State | str = "") -> Iterator[Iterator[Event]]:
        """Gives a `with` block each change to the disk's files from its start on, or from a cursor or a state."""
        request = {"disk": self.name, "cursor": cursor, "since": str(since)}
        with closing(self._transport.stream("DiskService/Watch", [request])) as stream:
            stream.receive()  # the watch has begun
            yield (Event._read(event) for message in stream for event in message.get("events", []))

    def status(self) -> Status:
        """Says how the last session ended, what survived, and what has changed since the last good checkpoint."""
        return Status._read(self._transport.call("DiskService/GetDisk", {"name": self.name, "installs": True}))

    def write(self, path: FilePath, data: str | bytes | BinaryIO) -> None:
        """Replaces a file in one durable step, and makes any missing parent directories. Text is UTF-8."""
        if isinstance(data, str):
            data = data.encode()
        source = io.BytesIO(data) if isinstance(data, bytes | bytearray | memoryview) else data

        def requests() -> Iterator[Message]:
            request: Message = {"disk": self.name, "path": _encoded(os.fsencode(path))}
            request["size"] = _remaining_bytes(source)
            chunk = source.read(_CHUNK_BYTES)
            while following := source.read(_CHUNK_BYTES):
                yield request | {"data": _encoded(chunk)}
                request, chunk = {}, following
            self._require_attempt()
            yield request | {"data": _encoded(chunk), "end": True}

        with self._transport.within(self._attempt_key):
            list(self._stream("FileService/WriteFile", requests()))

    def remove(self, path: FilePath) -> None:
        """Removes a file, or an empty directory."""
        self._call("FileService/RemoveFile", {"disk": self.name, "path": _encoded(os.fsencode(path))})

    def checkpoint(
        self,
        name: str = "",
        *,
        message: str = "",
        good: bool = False,
        if_changed: bool = False,
        wait: Literal["local", "bucket"] = "local",
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
    ) -> Checkpoint:
        """Saves the present state. With `if_changed`, returns the previous checkpoint if nothing has changed since."""
        request = {"disk": self.name, "name": name, "message": _text(message), "good": good, "ifChanged": if_changed}
        made = self._call("DiskService/CreateCheckpoint", request | {"wait": wait} | marks(labels, ttl))
        return Checkpoint(self._transport, made["checkpoint"])

    def checkpoints(self) -> list[Checkpoint]:
        """Lists the disk's checkpoints, oldest first."""
        found = self._call("DiskService/ListCheckpoints", {"disk": self.name})
        return [Checkpoint(self._transport, message) for message in found.get("checkpoints", [])]

    def at(self, name: str) -> Checkpoint:
        """Returns one of the disk's checkpoints, by name or by ref."""
        for checkpoint in self.checkpoints():
            if name in (checkpoint.name, checkpoint.ref):
                return checkpoint
        raise NotFoundError(f"disk {self.name!r} has no checkpoint {name!r}", "not_found")

    def restore_checkpoint(self, name: str, *, id: int = 0, rename: str = "") -> Checkpoint:
        """Brings back a checkpoint that was deleted or has expired. The options are those of `Client.restore`."""
        ref = f"{self.name}@{name.removeprefix(self.name + '@')}"
        restored = self._call("DiskService/Restore", {"ref": ref, "id": id, "name": rename})
        return Checkpoint(self._transport, restored["checkpoint"])

    def checkpoint_every(self, interval: Seconds, *, keep: int = 0, keep_for: Seconds = 0) -> None:
        """Schedules a checkpoint at each interval in which the disk has changed. An interval of 0 stops that."""
        schedule = {"every": _duration(interval), "keep": keep, "keepFor": _duration(keep_for)}
        self._call("DiskService/Update", {"ref": self.name, "schedule": schedule})

    def stop_pushing(self, url: str = "", *, tenant: str = "", name: str = "") -> None:
        """Stops the disk's standing copies, or those that match the arguments. Receivers keep what they have."""
        self._call("PushService/StopStandingCopies", {"disk": self.name, "url": url, "tenant": tenant, "name": name})

    def rollback(self, to: Checkpoint | str | None = None, *, force: bool = False) -> Checkpoint:
        """Returns to a checkpoint, by default the last good one. The result holds the state that was replaced."""
        ref = self.name if to is None else f"{self.name}@{str(to).removeprefix(self.name + '@')}"
        return Checkpoint(self._transport, self._call("DiskService/Rollback", {"ref": ref, "force": force})["saved"])

    def merge(
        self,
        source: State | str,
        *,
        base: State | str = "",
        prefer: Literal["ours", "theirs"] | None = None,
        ours_at: FilePath | Iterable[FilePath] = (),
        theirs_at: FilePath | Iterable[FilePath] = (),
        markers: bool = False,
        whole_files: bool = False,
        dry_run: bool = False,
    ) -> Merge:
        """Applies the source's changes since their base. Text files merge by line, unless `whole_files` is set.

        A conflict is decided by `ours_at` and `theirs_at`, then by `markers`, and then by `prefer`. Any that is left
        raises `MergeConflictError`, except in a dry run.
        """
        request: Message = {"source": str(source), "disk": self.name, "base": str(base), "dryRun": dry_run}
        request |= {"oursAt": _encoded_paths(ours_at), "theirsAt": _encoded_paths(theirs_at), "prefer": prefer}
        request |= {"markers": markers, "wholeFiles": whole_files}
        merge = Merge._read(self._call("DiskService/Merge", request | {"folderTable": True}))
        if not merge.merged and not dry_run:
            raise MergeConflictError(merge.conflicts)
        return merge

    @contextmanager
    def attempt(self, description: str = "an attempt from Python") -> Iterator[Attempt]:
        """Rolls the disk back if the block raises, or if this process or the server dies in it.

        The failed state is kept as a checkpoint, which the attempt's `result.after` names. During the attempt,
        the disk's files can be changed only through this object, or through its client from within the block.
        Other callers get `UnavailableError`.
        """
        machine = Path("/proc/sys/kernel/random/boot_id")
        request = {"disk": self.name, "command": _text(description)}
        request["machine"] = machine.read_text().strip() if machine.exists() else ""
        with closing(self._transport.stream("DiskService/BeginTry", [request])) as stream:
            first = next(iter(stream))
            begun, attempt = first["try"], Attempt(key=first.get("key", ""))

            def end(outcome: str, detail: str) -> Try:
                self._attempt, self._attempt_key = None, ""
                ending = {"disk": self.name, "id": begun["id"], "outcome": outcome, "good": attempt._good}
                attempt.result = Try._read(self._call("DiskService/EndTry", ending | {"detail": _text(detail)})["try"])
                return attempt.result

            self._attempt, self._attempt_key = stream, attempt.key
            try:
                with self._transport.within(attempt.key):
                    yield attempt
                self._require_attempt()
            except BaseException as failure:
                with suppress(CoppiceError):  # the server rolls back by itself once the stream is closed
                    end(_outcome_of(failure), repr(failure)[:1024])
                raise
            if end("succeeded", "").rolled_back:
                raise AttemptLostError(f"the attempt on {self.name} was interrupted, and is rolled back", "aborted")


def _outcome_of(failure: BaseException) -> str:
    if isinstance(failure, KeyboardInterrupt):
        return "signal"
    return "crash" if isinstance(failure, AttemptLostError) else "failed"
