"""Sandboxes: microVMs that pause, resume and fork with their memory."""

from __future__ import annotations

import base64
import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import BinaryIO

from ._disks import _CHUNK_BYTES, Disk, FilePath, _encoded
from ._durations import Seconds, _duration
from ._errors import CoppiceError
from ._results import Message, _optional_time, _time
from ._transport import Transport


@dataclass(frozen=True)
class SandboxReport:
    """What survived the last interruption. Files, processes and connections are each "kept", "lost" or "none"."""

    event: str
    detail: str
    source: str | None
    files: str
    processes: str
    connections: str
    later_writes_may_be_lost: bool
    as_of: datetime | None
    started_at: datetime | None

    @classmethod
    def _read(cls, m: Message) -> SandboxReport:
        return cls(
            m["event"],
            m["detail"],
            m.get("source"),
            m["files"],
            m["processes"],
            m["connections"],
            m.get("laterWritesMayBeLost", False),
            _optional_time(m, "asOf"),
            _optional_time(m, "startedAt"),
        )


@dataclass(frozen=True)
class SandboxStatus:
    state: str
    """One of "running", "paused", "stopped" and "died"."""
    runtime: str
    cpus: int
    memory: int
    node: str | None
    report: SandboxReport

    @classmethod
    def _read(cls, m: Message) -> SandboxStatus:
        s = m["settings"]
        report = SandboxReport._read(m["report"])
        return cls(m["state"], s["runtime"], s["cpus"], int(s["memory"]), m.get("node"), report)


@dataclass(frozen=True)
class Completed:
    """A command that has ended. Output that was sent to a file is not included."""

    status: int
    timed_out: bool
    stdout: bytes
    stderr: bytes


@dataclass(frozen=True)
class Secret:
    host: str
    header: str
    missing: bool
    """True if the server's machine does not have the secret's value, which must then be set again."""


@dataclass(frozen=True)
class Decision:
    time: datetime
    target: str
    allowed: bool
    brokered: bool
    reason: str

    @classmethod
    def _read(cls, m: Message) -> Decision:
        return cls(
            _time(m["time"]), m["target"], m.get("allowed", False), m.get("brokered", False), m.get("reason", "")
        )


@dataclass(frozen=True)
class Egress:
    allow: list[str]
    secrets: list[Secret]
    decisions: list[Decision]

    @classmethod
    def _read(cls, m: Message) -> Egress:
        secrets = [Secret(s["host"], s["header"], s.get("missing", False)) for s in m.get("secrets", [])]
        return cls(m.get("allow", []), secrets, [Decision._read(d) for d in m.get("decisions", [])])


def durations(**times: Seconds | None) -> Message:
    return {key: _duration(time) for key, time in times.items() if time is not None}


def _parts(field: str, file: BinaryIO) -> Iterator[Message]:
    read = getattr(file, "read1", file.read)  # so that what a pipe has is sent at once
    while chunk := read(_CHUNK_BYTES):
        yield {field: _encoded(chunk)}


def boot(transport: Transport, request: Message, kernel: FilePath, initrd: FilePath | None) -> Sandbox:
    def messages() -> Iterator[Message]:
        yield request
        yield from _parts("kernel", kernel_file)
        yield from _parts("initrd", initrd_file)
        yield {"end": True}

    with (
        open(kernel, "rb") as kernel_file,
        io.BytesIO() if initrd is None else open(initrd, "rb") as initrd_file,
        closing(transport.stream("SandboxService/CreateSandbox", messages())) as stream,
    ):
        (made,) = stream
        return Sandbox(transport, made["sandbox"]["name"])


class Sandbox:
    """A handle to a sandbox. Its methods call the server, and cache nothing."""

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport, self.name = transport, name

    def __repr__(self) -> str:
        return f"<Sandbox {self.name}>"

    @property
    def disk(self) -> Disk:
        """The sandbox's root disk."""
        return Disk(self._transport, self.name)

    def _call(self, method: str, **request: object) -> Message:
        return self._transport.call(f"SandboxService/{method}", {"name": self.name, **request})

    def _become(self, verb: str) -> SandboxStatus:
        return SandboxStatus._read(self._call(f"{verb}Sandbox")["sandbox"])

    def status(self) -> SandboxStatus:
        return self._become("Get")

    def pause(self) -> SandboxStatus:
        """Stores the sandbox's memory, and ends its VM."""
        return self._become("Pause")

    def resume(self) -> SandboxStatus:
        return self._become("Resume")

    def stop(self) -> SandboxStatus:
        """Ends the sandbox's processes, even paused ones, and keeps its files."""
        return self._become("Stop")

    def start(self) -> SandboxStatus:
        """Boots the sandbox if it has stopped or died, and resumes it if it is paused."""
        return self._become("Start")

    def delete(self) -> None:
        self._call("RemoveSandbox")

    def fork(self, name: str) -> Sandbox:
        """Starts a copy of the sandbox, with its processes."""
        self._call("ForkSandbox", source=self.name, name=name)
        return Sandbox(self._transport, name)

    def forks(self, name: str, count: int) -> list[Sandbox]:
        """Starts the copies NAME-1 to NAME-COUNT, either all of them or none."""
        if count < 1:
            raise ValueError("count must be at least 1")
        made = self._call("ForkSandbox", source=self.name, name=name, count=count)
        return [Sandbox(self._transport, sandbox["name"]) for sandbox in made["sandboxes"]]

    def exec(
        self,
        command: str | Sequence[FilePath],
        *,
        input: str | bytes | BinaryIO | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        dir: str = "/",
        timeout: Seconds | None = None,
    ) -> Completed:
        """Runs a list of arguments as a program, or a string with sh. Output can be streamed to files."""
        request = {
            "name": self.name,
            "command": ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command],
            "env": [f"{name}={value}" for name, value in (env or {}).items()],
            "dir": dir,
            "input": input is not None,
            **durations(timeout=timeout),
        }
        out, err = io.BytesIO(), io.BytesIO()
        failures: list[Exception] = []
        with closing(self._transport.stream("SandboxService/Exec", [request])) as stream:
            for message in stream:
                if "id" in message and input is not None:
                    threading.Thread(target=self._feed, args=(message["id"], input, failures), daemon=True).start()
                for key, file in ("stdout", stdout or out), ("stderr", stderr or err):
                    if key in message:
                        file.write(base64.b64decode(message[key]))
                        file.flush()
        if failures:
            raise failures[0]
        ended = message["exit"]
        return Completed(ended.get("status", 0), ended.get("timedOut", False), out.getvalue(), err.getvalue())

    def _feed(self, command: str, data: str | bytes | BinaryIO, failures: list[Exception]) -> None:
        """Sends a command's input. If reading it fails, no end is sent, so the server kills the command."""

        def messages() -> Iterator[Message]:
            yield {"name": self.name, "id": command}
            try:
                raw = data.encode() if isinstance(data, str) else data
                yield from _parts("data", io.BytesIO(raw) if isinstance(raw, bytes) else raw)
            except (OSError, TypeError, ValueError, AttributeError) as cause:
                failures.append(cause)
            else:
                yield {"end": True}

        # The command's own stream says if the server has gone.
        with suppress(CoppiceError), closing(self._transport.stream("SandboxService/SendInput", messages())) as stream:
            list(stream)

    def egress(self) -> Egress:
        """Returns the sandbox's rules, its secrets' names and the proxy's last decisions."""
        return Egress._read(self._call("GetEgress").get("egress", {}))

    def allow(self, *rules: str) -> None:
        """Adds egress rules: presets, HOST, *.DOMAIN, * or addresses. Without :PORT, they allow 80 and 443."""
        self._call("SetEgress", allow=rules)

    def revoke(self, *rules: str) -> None:
        """Removes egress rules, and closes the connections that are no longer allowed."""
        self._call("SetEgress", revoke=rules)

    def set_rules(self, rules: Iterable[str]) -> None:
        """Replaces all of the sandbox's egress rules in one step."""
        self._call("SetEgress", revokeAll=True, allow=listed(rules))

    def set_secret(self, host: str, header: str, value: str) -> None:
        """Makes the proxy add a header to HTTPS requests for a host. The guest never sees the value."""
        self._call("SetEgress", secrets=[{"host": host, "header": header, "value": str(value)}])

    def remove_secrets(self, host: str) -> None:
        self._call("SetEgress", removeSecrets=[host])


def listed(texts: Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)
