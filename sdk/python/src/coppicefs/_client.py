"""The way to a server."""

import os
from collections.abc import Mapping
from pathlib import Path

from ._disks import Disk, Seconds, marks
from ._transport import Transport


class Client:
    """One server, or one cluster, as one caller sees it. Threads can share it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
        self,
        name: str,
        *,
        block: int | None = None,
        link: str | None = None,
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
    ) -> Disk:
        """Makes a files disk, or a block disk of a size in bytes, or a view of the bucket at a URL."""
        request = {"name": name, **marks(labels, ttl)}
        if block is not None:
            request |= {"kind": "block", "size": block}
        if link is not None:
            request["link"] = {"url": link}
        self._transport.call("DiskService/CreateDisk", request)
        return Disk(self._transport, name)

    def disk(self, name: str) -> Disk:
        """Returns a disk that exists."""
        self._transport.call("DiskService/GetDisk", {"name": name})
        return Disk(self._transport, name)

    def disks(self, *labels: str) -> list[Disk]:
        """Lists the disks that have every one of the labels, each given as KEY or KEY=VALUE."""
        found = self._transport.call("DiskService/ListDisks", {"labels": labels})
        return [Disk(self._transport, disk["name"]) for disk in found.get("disks", [])]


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

    With no server, it uses the socket in the data directory. Each argument defaults to the command's variable for it,
    such as COPPICE_TOKEN.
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
