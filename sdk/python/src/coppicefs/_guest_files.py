"""The files of a sandbox's guest."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import BinaryIO

from ._commands import Input, parts
from ._disks import FilePath, _encoded
from ._results import Message, _time
from ._transport import Transport


def _path(text: str) -> str:
    return os.fsdecode(base64.b64decode(text))


@dataclass(frozen=True)
class GuestFile:
    path: str
    kind: str
    """One of "file", "directory", "other", and "symlink" for a link that leads nowhere."""
    size: int
    mode: int
    owner: str
    group: str
    modified: datetime
    target: str | None

    @classmethod
    def _read(cls, m: Message) -> GuestFile:
        target = _path(m["target"]) if "target" in m else None
        size, mode = int(m.get("size", 0)), m.get("mode", 0)
        return cls(_path(m["path"]), m["kind"], size, mode, m["owner"], m["group"], _time(m["modified"]), target)


@dataclass(frozen=True)
class GuestChange:
    kind: str
    """One of "create", "write", "remove", "rename" and "chmod"."""
    path: str
    """Relative to the directory that is watched."""


class GuestFiles:
    """A relative path starts at the user's home. A change is durable when its call returns."""

    def __init__(self, transport: Transport, sandbox: str, user: str) -> None:
        self._transport, self._sandbox, self._user = transport, sandbox, user

    def of(self, user: str) -> GuestFiles:
        """Returns the same files for another user, who then owns what is created."""
        return GuestFiles(self._transport, self._sandbox, user)

    def _at(self, path: FilePath) -> Message:
        return {"at": {"sandbox": self._sandbox, "path": _encoded(os.fsencode(path)), "user": self._user}}

    def _call(self, method: str, path: FilePath, **request: object) -> Message:
        return self._transport.call(f"SandboxService/{method}", self._at(path) | request)

    def stat(self, path: FilePath) -> GuestFile:
        return GuestFile._read(self._call("StatGuestFile", path)["file"])

    def list(self, path: FilePath = ".", depth: int = 1) -> list[GuestFile]:
        return [GuestFile._read(f) for f in self._call("ListGuestFiles", path, depth=depth).get("files", [])]

    def mkdir(self, path: FilePath) -> None:
        self._call("MakeGuestDirectory", path)

    def move(self, path: FilePath, to: FilePath) -> None:
        self._call("MoveGuestFile", path, to=_encoded(os.fsencode(to)))

    def remove(self, path: FilePath) -> None:
        """Removes a file, or a directory with all that is in it."""
        self._call("RemoveGuestFile", path)

    def read(self, path: FilePath) -> bytes:
        content = io.BytesIO()
        self.download(path, content)
        return content.getvalue()

    def download(self, path: FilePath, into: BinaryIO) -> None:
        with closing(self._transport.stream("SandboxService/ReadGuestFile", [self._at(path)])) as stream:
            into.writelines(base64.b64decode(message.get("data", "")) for message in stream)

    def write(self, path: FilePath, data: Input) -> None:
        """Replaces a file's content, and makes the directories above it."""

        def messages() -> Iterator[Message]:
            yield self._at(path)
            yield from parts("data", data)
            yield {"end": True}

        with closing(self._transport.stream("SandboxService/WriteGuestFile", messages())) as stream:
            (_,) = stream

    @contextmanager
    def watch(self, path: FilePath, recursive: bool = True) -> Iterator[Iterator[GuestChange]]:
        """Gives the changes in a directory from now on. It raises if it misses one, or the sandbox is paused."""
        request = self._at(path) | {"recursive": recursive}
        with closing(self._transport.stream("SandboxService/WatchGuestFiles", [request])) as stream:
            stream.receive()
            yield (GuestChange(m["kind"], _path(m["path"])) for m in stream)
