"""The Python client of Coppice: disks that checkpoint and branch in constant time."""

from ._client import Client, connect
from ._disks import Attempt, Checkpoint, Disk, State
from ._errors import (
    AlreadyExistsError,
    AttemptLostError,
    BusyError,
    CoppiceError,
    DeniedError,
    MergeConflictError,
    NotFoundError,
    UnavailableError,
)
from ._results import (
    Change,
    CheckpointInfo,
    Conflict,
    DiskInfo,
    File,
    LastSession,
    Merge,
    Range,
    Status,
    Tally,
    Try,
)
from ._sandboxes import Completed, Decision, Egress, Sandbox, SandboxReport, SandboxStatus, Secret

__all__ = [
    "AlreadyExistsError",
    "Attempt",
    "AttemptLostError",
    "BusyError",
    "Change",
    "Checkpoint",
    "CheckpointInfo",
    "Client",
    "Completed",
    "Conflict",
    "CoppiceError",
    "Decision",
    "DeniedError",
    "Disk",
    "DiskInfo",
    "Egress",
    "File",
    "LastSession",
    "Merge",
    "MergeConflictError",
    "NotFoundError",
    "Range",
    "Sandbox",
    "SandboxReport",
    "SandboxStatus",
    "Secret",
    "State",
    "Status",
    "Tally",
    "Try",
    "UnavailableError",
    "connect",
]
