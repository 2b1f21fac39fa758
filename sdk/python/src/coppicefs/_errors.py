"""The exceptions that this package raises."""

from ._results import Conflict


class CoppiceError(Exception):
    """The base class of every failed call. `code` is the API's error code, such as "not_found"."""

    def __init__(self, message: str, code: str = "unknown") -> None:
        super().__init__(message)
        self.code = code


class NotFoundError(CoppiceError):
    """There is no such disk, checkpoint, file or sandbox."""


class AlreadyExistsError(CoppiceError):
    """The name is taken."""


class DeniedError(CoppiceError):
    """The token is not valid, or does not allow the call."""


class BusyError(CoppiceError):
    """Something else is using the disk, or the sandbox's state does not allow the call."""


class UnavailableError(CoppiceError):
    """The server, or its bucket, did not answer. A change may or may not have been made.

    It is also raised, with nothing changed, while somebody else's attempt is running on the disk.
    """


class AttemptLostError(CoppiceError):
    """The server ended an attempt before its block finished, so its changes are rolled back."""


class MergeConflictError(CoppiceError):
    """Both sides changed some paths, so nothing was merged."""

    def __init__(self, conflicts: list[Conflict]) -> None:
        shown = ", ".join(repr(conflict.path) for conflict in conflicts[:5])
        super().__init__(f"nothing was merged, since both sides changed {shown}{', ...' * (len(conflicts) > 5)}")
        self.conflicts = conflicts


_KINDS = {
    "not_found": NotFoundError,
    "already_exists": AlreadyExistsError,
    "permission_denied": DeniedError,
    "unauthenticated": DeniedError,
    "failed_precondition": BusyError,
    "unavailable": UnavailableError,
}


def from_wire(error: dict[str, str]) -> CoppiceError:
    code = error.get("code", "unknown")
    return _KINDS.get(code, CoppiceError)(error.get("message", code), code)
