"""Connecting to a server, and the calls that are not about one disk or sandbox."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ._commands import durations, variables
from ._disks import Disk, FilePath, State, marks
from ._durations import Seconds
from ._results import Deleted, Message, StandingCopy
from ._sandboxes import Sandbox, SandboxResources, Template, Workspace, boot, listed
from ._transport import Transport


class Client:
    """A client of one server or cluster, with one caller's token. Threads can share it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
        self,
        name: str,
        *,
        block: int | None = None,
        link: str | None = None,
        owner: tuple[int, int] | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
    ) -> Disk:
        """Makes a files disk, a block disk of a given size in bytes, or a linked disk for a bucket's URL.

        `owner` is the uid and gid of its root directory, and of linked objects that name no owner.
        """
        request = {"name": name, **marks(labels, ttl)}
        if block is not None:
            request |= {"kind": "block", "size": block}
        if link is not None:
            request["link"] = {"url": link}
        if owner is not None:
            request["owner"] = {"uid": owner[0], "gid": owner[1]}
        self._transport.call("DiskService/CreateDisk", request)
        return Disk(self._transport, name)

    def disk(self, name: str) -> Disk:
        """Returns an existing disk, or raises `NotFoundError`."""
        self._transport.call("DiskService/GetDisk", {"name": name})
        return Disk(self._transport, name)

    def disks(self, *labels: str) -> list[Disk]:
        """Lists the disks that have every one of the labels, each given as KEY or KEY=VALUE."""
        found = self._transport.call("DiskService/ListDisks", {"labels": labels})
        return [Disk(self._transport, disk["name"]) for disk in found.get("disks", [])]

    def space(self, disk: Disk | str = "") -> dict[str, int]:
        """Says how many bytes removing each disk or checkpoint would free. A disk counts with its checkpoints."""
        entries = self._transport.call("DiskService/MeasureSpace", {"disk": str(disk)}).get("entries", [])
        return {entry["ref"]: int(entry.get("exclusiveBytes", 0)) for entry in entries if "deleted" not in entry}

    def standing_copies(self) -> list[StandingCopy]:
        """Lists the pushes that the server repeats, with their lag."""
        found = self._transport.call("PushService/ListStandingCopies", {})
        return [StandingCopy._read(copy) for copy in found.get("copies", [])]

    def deleted(self, *labels: str) -> list[Deleted]:
        """Lists the disks and checkpoints that can be restored, in the order of deletion. Labels are as for `disks`."""
        found = self._transport.call("DiskService/ListDeleted", {"labels": labels})
        entries = map(Deleted._read, found.get("disks", []) + found.get("checkpoints", []))
        return sorted(entries, key=lambda entry: entry.deleted)

    def restore(self, name: str, *, id: int = 0, rename: str = "") -> Disk:
        """Brings back a disk that was deleted or has expired within the last day, with its checkpoints.

        If several had the name, it takes the one deleted last, unless `id` chooses another from `deleted`.
        """
        if "@" in name:
            raise ValueError(f"{name!r} is a checkpoint; use its disk's restore_checkpoint")
        restored = self._transport.call("DiskService/Restore", {"ref": name, "id": id, "name": rename})
        return Disk(self._transport, restored["disk"]["name"])

    def purge(self, ref: str, *, id: int = 0) -> None:
        """Permanently removes a disk or a checkpoint that has already been deleted. `id` is as for `restore`."""
        self._transport.call("DiskService/Purge", {"ref": ref, "id": id})

    def create_sandbox(
        self,
        name: str = "",
        source: State | str = "",
        *,
        template: str = "",
        runtime: str = "",
        kernel: FilePath | None = None,
        initrd: FilePath | None = None,
        image: bool = False,
        cpus: int | None = None,
        memory: int | None = None,
        env: Mapping[str, str] | None = None,
        user: str = "",
        labels: Mapping[str, str] | None = None,
        allow: Iterable[str] = (),
        workspaces: Iterable[Workspace] = (),
        idle: Seconds | None = None,
        session_limit: Seconds | None = None,
        at_limit: str = "pause",
        boot_args: str = "",
    ) -> Sandbox:
        """Forks a template, or branches a block disk and boots it. It returns once exec works."""
        settings: Message = {"runtime": runtime, "cpus": cpus, "memory": memory, "bootArgs": boot_args}
        settings |= {"env": variables(env), "user": user, "labels": dict(labels or {}), "atLimit": at_limit}
        request = {"name": name, "source": str(source), "template": template, "image": image, "allow": listed(allow)}
        request["settings"] = settings | durations(idle=idle, sessionLimit=session_limit)
        request["workspaces"] = [workspace._message() for workspace in workspaces]
        return boot(self._transport, request, kernel, initrd)

    def sandbox_limits(self) -> tuple[SandboxResources, SandboxResources]:
        """Returns the tenant's limits, and what its running sandboxes use."""
        found = self._transport.call("SandboxService/GetSandboxLimits", {})
        return SandboxResources._read(found.get("limits", {})), SandboxResources._read(found.get("used", {}))

    def set_sandbox_limits(
        self, *, sandboxes: int | None = None, cpus: int | None = None, memory: int | None = None
    ) -> None:
        """Changes the limits that are given. It needs an administrator."""
        limits = {"sandboxes": sandboxes, "cpus": cpus, "memory": memory}
        self._transport.call("SandboxService/SetSandboxLimits", limits)

    def templates(self) -> list[Template]:
        found = self._transport.call("SandboxService/ListTemplates", {})
        return [Template._read(template) for template in found.get("templates", [])]

    def delete_template(self, name: str) -> None:
        self._transport.call("SandboxService/RemoveTemplate", {"name": name})

    def sandbox(self, name: str) -> Sandbox:
        """Returns an existing sandbox, or raises `NotFoundError`."""
        self._transport.call("SandboxService/GetSandbox", {"name": name})
        return Sandbox(self._transport, name)

    def sandboxes(self) -> list[Sandbox]:
        found = self._transport.call("SandboxService/ListSandboxes", {})
        return [Sandbox(self._transport, sandbox["name"]) for sandbox in found.get("sandboxes", [])]


def connect(
    server: str | None = None,
    *,
    token: str | None = None,
    data: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    ca: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> Client:
    """Returns a client, which connects when it is first used.

    With no `server`, it uses the socket in the data directory. Each argument defaults to the environment variable
    that the `coppice` command reads, such as COPPICE_TOKEN.
    """

    def setting(name: str, given: str | os.PathLike[str] | None) -> str:
        if given is None:
            return os.environ.get(f"COPPICE_{name.upper()}", "").strip()
        if not os.fspath(given).strip():  # an unset variable of the caller's must not mean no token
            raise ValueError(f"{name} is empty")
        return os.fspath(given).strip()

    headers = {}
    if secret := setting("token", token):
        headers["Authorization"] = f"Bearer {secret}"
    if name := setting("tenant", tenant):
        headers["Coppice-Tenant"] = name
    home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folder = Path(setting("data", data) or f"{home}/coppice").expanduser().absolute()
    servers = "" if data is not None and server is None else setting("server", server)
    insecure = insecure or setting("insecure", None).lower() in ("1", "true")
    return Client(Transport(str(folder), servers, headers, os.path.expanduser(setting("ca", ca)) or None, insecure))
