"""Commands in a sandbox."""

from __future__ import annotations

import base64
import io
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import BinaryIO

from ._disks import _CHUNK_BYTES, FilePath, _encoded
from ._durations import Seconds, _duration
from ._errors import CoppiceError
from ._results import Message
from ._transport import Stream, Transport

Input = str | bytes | BinaryIO


@dataclass(frozen=True)
class Completed:
    """A command that has ended. Output that was sent to a file is not included."""

    status: int
    timed_out: bool
    stdout: bytes
    stderr: bytes
    skipped: int = 0
    """How many bytes are missing from the start of the output, since a guest keeps only its last 1 MiB."""


def durations(**times: Seconds | None) -> Message:
    return {key: _duration(time) for key, time in times.items() if time is not None}


def variables(env: Mapping[str, str] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (env or {}).items()]


def parts(field: str, data: Input) -> Iterator[Message]:
    raw = data.encode() if isinstance(data, str) else data
    file = io.BytesIO(raw) if isinstance(raw, bytes) else raw
    read = getattr(file, "read1", file.read)  # so that what a pipe has is sent at once
    while chunk := read(_CHUNK_BYTES):
        yield {field: _encoded(chunk)}


def exec_request(
    sandbox: str,
    command: str | Sequence[FilePath],
    env: Mapping[str, str] | None,
    dir: str,
    user: str,
    timeout: Seconds | None,
) -> Message:
    words = ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
    request = {"name": sandbox, "command": words, "env": variables(env), "dir": dir, "user": user}
    return request | durations(timeout=timeout)


def run(
    transport: Transport, request: Message, input: Input | None, stdout: BinaryIO | None, stderr: BinaryIO | None
) -> Completed:
    failures: list[Exception] = []

    def started(command: str) -> None:
        if input is not None:
            first = {"name": request["name"], "id": command}
            threading.Thread(target=_feed, args=(transport, first, input, failures), daemon=True).start()

    completed = _follow(transport.stream("SandboxService/Exec", [request]), stdout, stderr, started)
    if failures:
        raise failures[0]
    return completed


def _follow(
    stream: Stream, stdout: BinaryIO | None, stderr: BinaryIO | None, started: Callable[[str], None]
) -> Completed:
    out, err, skipped = io.BytesIO(), io.BytesIO(), 0
    with closing(stream):
        for message in stream:
            if "id" in message:
                started(message["id"])
            skipped += int(message.get("skipped", 0))
            for key, file in ("stdout", stdout or out), ("stderr", stderr or err):
                if key in message:
                    file.write(base64.b64decode(message[key]))
                    file.flush()
    ended = message["exit"]
    return Completed(ended.get("status", 0), ended.get("timedOut", False), out.getvalue(), err.getvalue(), skipped)


def _feed(transport: Transport, first: Message, data: Input, failures: list[Exception]) -> None:
    """Sends a command's input. If reading it fails, no end is sent, so the server kills the command."""

    def messages() -> Iterator[Message]:
        yield first
        try:
            yield from parts("data", data)
        except (OSError, TypeError, ValueError, AttributeError) as cause:
            failures.append(cause)
        else:
            yield {"end": True}

    # The command's own stream says if the server has gone.
    with suppress(CoppiceError), closing(transport.stream("SandboxService/SendInput", messages())) as stream:
        list(stream)


class Command:
    """A command that has been started. It goes on through a pause, and whatever becomes of this process."""

    def __init__(self, transport: Transport, sandbox: str, described: Message) -> None:
        self._transport, self._names = transport, {"name": sandbox, "id": described["id"]}
        self.pid: int = described.get("pid", 0)
        self.command: list[str] = described["command"]
        self.status: int | None = described["exit"].get("status", 0) if "exit" in described else None
        """Its exit status, if it had ended when it was listed."""

    def __repr__(self) -> str:
        return f"<Command {self.pid} {self.command}>"

    def wait(self, *, stdout: BinaryIO | None = None, stderr: BinaryIO | None = None) -> Completed:
        """Returns the command's output from its start, once it has ended. Output can be streamed to files."""
        stream = self._transport.stream("SandboxService/JoinCommand", [self._names])
        return _follow(stream, stdout, stderr, lambda _: None)

    def write(self, data: Input) -> None:
        """Sends input to a command that was started with input or on a terminal."""
        self._send(data, keep_open=True)

    def close_input(self) -> None:
        self.write(b"")  # This resumes a sandbox that is paused.
        self._send(b"", keep_open=False)

    def _send(self, data: Input, keep_open: bool) -> None:
        def messages() -> Iterator[Message]:
            yield {**self._names, "keepOpen": keep_open}
            yield from parts("data", data)
            yield {"end": True}

        with closing(self._transport.stream("SandboxService/SendInput", messages())) as stream:
            list(stream)

    def resize(self, rows: int, columns: int) -> None:
        size = {"rows": rows, "columns": columns}
        self._transport.call("SandboxService/ResizeTerminal", {**self._names, "size": size})

    def kill(self, number: int = signal.SIGTERM) -> None:
        """Sends a signal to the command's process group."""
        self._transport.call("SandboxService/SignalCommand", {**self._names, "signal": int(number)})
