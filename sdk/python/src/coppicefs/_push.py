"""The server that a push goes to."""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path

from ._results import Message


@dataclass(frozen=True)
class Receiver:
    """Another server, and what the source needs to call it. The token defaults to COPPICE_TO_TOKEN.

    An administrator may name a `token_file` on the source's host instead, and `ca` is then a path there too.
    """

    url: str
    token: str | None = field(default=None, repr=False)
    tenant: str = ""
    ca: str | os.PathLike[str] | None = None
    insecure: bool = False
    token_file: str | os.PathLike[str] | None = None

    def _message(self) -> Message:
        message: Message = {"url": self.url, "tenant": self.tenant, "insecure": self.insecure}
        if self.token_file is not None:
            files = {"tokenFile": os.fspath(self.token_file), "caFile": os.fspath(self.ca or "")}
            return message | files | {"token": self.token or ""}
        message["token"] = os.environ.get("COPPICE_TO_TOKEN", "") if self.token is None else self.token
        if self.ca is not None:
            message["ca"] = base64.b64encode(Path(self.ca).expanduser().read_bytes()).decode()
        return message
