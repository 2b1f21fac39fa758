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

__all__ = [
    "AlreadyExistsError",
    "Attempt",
    "AttemptLostError",
    "BusyError",
    "Change",
    "Checkpoint",
    "CheckpointInfo",
    "Client",
    "Conflict",
    "CoppiceError",
    "DeniedError",
    "Disk",
    "DiskInfo",
    "File",
    "LastSession",
    "Merge",
    "MergeConflictError",
    "NotFoundError",
    "Range",
    "State",
    "Status",
    "Tally",
    "Try",
    "UnavailableError",
    "connect",
]
