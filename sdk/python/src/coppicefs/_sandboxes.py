"""Sandboxes: microVMs that pause, resume and fork with their memory."""

from __future__ import annotations

import io
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from typing import BinaryIO
from urllib.parse import quote

from ._commands import Command, Completed, Input, durations, exec_request, parts, run
from ._disks import Disk, FilePath
from ._durations import Seconds
from ._guest_files import GuestFiles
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
class Workspace:
    """A files disk that a guest mounts. A fork gets a branch of a writable one, and shares one that is read-only."""

    ref: str
    path: str
    read_only: bool = False

    @classmethod
    def _read_all(cls, m: Message) -> tuple[Workspace, ...]:
        return tuple(cls(w["ref"], w["path"], w.get("readOnly", False)) for w in m.get("workspaces", []))

    def _message(self) -> Message:
        return {"ref": self.ref, "path": self.path, "readOnly": self.read_only}


@dataclass(frozen=True)
class SandboxStatus:
    state: str
    """One of "running", "paused", "stopped" and "died"."""
    runtime: str
    cpus: int
    memory: int
    node: str | None
    report: SandboxReport
    workspaces: tuple[Workspace, ...] = ()

    @classmethod
    def _read(cls, m: Message) -> SandboxStatus:
        s = m["settings"]
        report = SandboxReport._read(m["report"])
        return cls(m["state"], s["runtime"], s["cpus"], int(s["memory"]), m.get("node"), report, Workspace._read_all(m))


@dataclass(frozen=True)
class Template:
    name: str
    runtime: str
    cpus: int
    memory: int
    created: datetime
    workspaces: tuple[Workspace, ...] = ()

    @classmethod
    def _read(cls, m: Message) -> Template:
        s = m["settings"]
        return cls(m["name"], s["runtime"], s["cpus"], int(s["memory"]), _time(m["created"]), Workspace._read_all(m))


@dataclass(frozen=True)
class SandboxResources:
    """Totals over a tenant's running sandboxes. In a limit, zero means none."""

    sandboxes: int
    cpus: int
    memory: int

    @classmethod
    def _read(cls, m: Message) -> SandboxResources:
        return cls(int(m.get("sandboxes", 0)), int(m.get("cpus", 0)), int(m.get("memory", 0)))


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


def boot(transport: Transport, request: Message, kernel: FilePath | None, initrd: FilePath | None) -> Sandbox:
    def messages() -> Iterator[Message]:
        yield request
        yield from parts("kernel", kernel_file)
        yield from parts("initrd", initrd_file)
        yield {"end": True}

    with (
        io.BytesIO() if kernel is None else open(kernel, "rb") as kernel_file,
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

    def set_session_limit(self, limit: Seconds | None) -> None:
        """Changes how long each session lasts. If the sandbox is running, the new limit counts from now."""
        self._call("SetSessionLimit", **durations(limit=limit))

    def checkpoint(self, name: str = "") -> str:
        """Keeps the sandbox's disks and memory, and returns the checkpoint's name."""
        return str(self._call("CheckpointSandbox", checkpoint=name)["checkpoint"])

    def rollback(self, checkpoint: str = "") -> SandboxStatus:
        """Returns the sandbox's disks and memory to a checkpoint, by default its latest."""
        return SandboxStatus._read(self._call("RollbackSandbox", checkpoint=checkpoint)["sandbox"])

    def delete_checkpoint(self, name: str) -> None:
        self._call("RemoveSandboxCheckpoint", checkpoint=name)

    def save_template(self, name: str) -> Template:
        """Saves the sandbox as a template, with its processes and without its secrets."""
        made = self._transport.call("SandboxService/CreateTemplate", {"name": name, "sandbox": self.name})
        return Template._read(made["template"])

    def exec(
        self,
        command: str | Sequence[FilePath],
        *,
        input: Input | None = None,
        stdout: BinaryIO | None = None,
        stderr: BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        dir: str = "",
        user: str = "",
        timeout: Seconds | None = None,
        attempt: bool = False,
    ) -> Completed:
        """Runs a list of arguments as a program, or a string with sh. Output can be streamed to files.

        With `attempt`, the whole sandbox is rolled back unless the command exits with 0.
        """
        request = exec_request(self.name, command, env, dir, user, timeout)
        request |= {"input": input is not None, "try": attempt}
        return run(self._transport, request, input, stdout, stderr)

    def spawn(
        self,
        command: str | Sequence[FilePath],
        *,
        input: bool = False,
        terminal: tuple[int, int] | None = None,
        env: Mapping[str, str] | None = None,
        dir: str = "",
        user: str = "",
        timeout: Seconds | None = None,
    ) -> Command:
        """Starts a command in the background, on a terminal of (rows, columns) if one is given."""
        request = exec_request(self.name, command, env, dir, user, timeout) | {"input": input, "background": True}
        if terminal is not None:
            request["terminal"] = {"rows": terminal[0], "columns": terminal[1]}
        with closing(self._transport.stream("SandboxService/Exec", [request])) as stream:
            return Command(self._transport, self.name, next(iter(stream))["command"])

    def commands(self) -> list[Command]:
        """Returns the commands that are running, and those that have ended and can still be waited for."""
        return [Command(self._transport, self.name, c) for c in self._call("ListCommands").get("commands", [])]

    @property
    def files(self) -> GuestFiles:
        """The guest's files, for the sandbox's default user."""
        return GuestFiles(self._transport, self.name, "")

    def connect(self, port: int) -> socket.socket:
        """Returns a connection to a TCP port on the guest's loopback address."""
        return self._transport.upgrade(f"SandboxService/ports/{quote(self.name, safe='')}/{port:d}", "tcp")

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
