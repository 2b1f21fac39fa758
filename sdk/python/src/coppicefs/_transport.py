"""The Connect protocol, as JSON over HTTP/1.1. Each call has a connection of its own, so threads share nothing."""

import http.client
import io
import ipaddress
import json
import os
import select
import socket
import ssl
import struct
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from urllib.parse import SplitResult, urlsplit

from ._errors import CoppiceError, UnavailableError, from_wire
from ._results import Message

_CONNECT_SECONDS = 5
_FAILOVER_SECONDS = 30
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2

# The key of each attempt that the running thread or task is inside, with the transport that began it.
_attempts: ContextVar[tuple[tuple["Transport", str], ...]] = ContextVar("attempts", default=())


class _SocketConnection(http.client.HTTPConnection):
    def __init__(self, data: str) -> None:
        super().__init__("localhost")
        self._data = data

    def connect(self) -> None:
        folder = os.open(self._data, os.O_PATH)  # the whole path may be too long for a socket's address
        self.sock = socket.socket(socket.AF_UNIX)
        try:
            self.sock.connect(f"/proc/self/fd/{folder}/control.sock")
        finally:
            os.close(folder)


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _server_url(text: str, insecure: bool) -> SplitResult:
    url = urlsplit(text.rstrip("/"))
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("a server's URL is like https://host:7070, with commas between several")
    if url.scheme == "http" and not insecure and not _is_loopback(url.hostname):
        raise ValueError(f"the token would go to {url.hostname} in the clear; use https://, or pass insecure=True")
    return url


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as cause:
        raise UnavailableError(f"lost the connection to the server: {cause}", "unavailable") from cause


def _failure(response: http.client.HTTPResponse) -> CoppiceError:
    if response.getheader("Content-Type") == "application/json":
        return from_wire(json.load(response))
    return UnavailableError(f"the server answered {response.status} {response.reason}", "unavailable")


class Stream:
    """The messages of one streamed response."""

    def __init__(self, connection: http.client.HTTPConnection, response: http.client.HTTPResponse) -> None:
        self._connection, self._response = connection, response

    def __iter__(self) -> Iterator[Message]:
        while (message := self.receive()) is not None:
            yield message

    def receive(self) -> Message | None:
        flags, length = _ENVELOPE.unpack(self._read(_ENVELOPE.size))
        message: Message = json.loads(self._read(length))
        if not flags & _END_OF_STREAM:
            return message
        if "error" in message:
            raise from_wire(message["error"])
        return None

    def _read(self, n: int) -> bytes:
        with _connected():
            if len(data := self._response.read(n)) < n:
                raise http.client.IncompleteRead(data)
            return data

    def has_news(self) -> bool:
        """Reports whether the server has sent more, or has closed the connection."""
        poll = select.poll()
        poll.register(self._response, select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        self._response.close()
        self._connection.close()


class Transport:
    def __init__(self, data: str, server: str, headers: dict[str, str], ca: str | None, insecure: bool) -> None:
        self._data, self._headers, self._ca, self._insecure = data, headers, ca, insecure
        self._servers = [_server_url(text, insecure) for text in server.replace(",", " ").split()]
        secure = any(url.scheme == "https" for url in self._servers)
        self._tls = ssl.create_default_context(cafile=ca) if secure else None

    @contextmanager
    def within(self, key: str) -> Iterator[None]:
        """Makes this thread's or task's calls part of the attempt with a key. An empty key changes nothing."""
        outer = _attempts.get()
        _attempts.set((*outer, (self, key)))
        try:
            yield
        finally:
            _attempts.set(outer)

    def _caller_headers(self) -> dict[str, str]:
        """Returns the headers that identify the caller and its attempts, including an enclosing `coppice try`."""
        keys = [os.environ.get("COPPICE_TRY", "").strip(), *(key for by, key in _attempts.get() if by is self)]
        listed = ",".join(filter(None, keys))
        return self._headers | ({"Coppice-Try": listed} if listed else {})

    def environment(self) -> dict[str, str]:
        """Returns the variables with which the `coppice` command acts as this caller does."""
        headers = self._caller_headers()
        return {
            "COPPICE_DATA": self._data,
            "COPPICE_SERVER": ",".join(url.geturl() for url in self._servers),
            "COPPICE_TOKEN": headers.get("Authorization", "").removeprefix("Bearer "),
            "COPPICE_TENANT": headers.get("Coppice-Tenant", ""),
            "COPPICE_TRY": headers.get("Coppice-Try", ""),
            "COPPICE_CA": self._ca or "",
            "COPPICE_INSECURE": str(self._insecure),
        }

    def _connect(self) -> tuple[http.client.HTTPConnection, str]:
        """Returns a connection, and the path that the API is under."""
        connection: http.client.HTTPConnection = _SocketConnection(self._data)
        prefix, where = "", f"in {self._data}; start one with 'coppice serve'"
        if self._servers:
            url = self._servers[0]
            connection = http.client.HTTPConnection(url.netloc, timeout=_CONNECT_SECONDS)
            if url.scheme == "https":
                connection = http.client.HTTPSConnection(url.netloc, timeout=_CONNECT_SECONDS, context=self._tls)
            prefix, where = url.path, f"at {url.geturl()}"
        try:
            connection.connect()
        except OSError as cause:
            connection.close()
            raise UnavailableError(f"no server answers {where} ({cause})", "unavailable") from cause
        connection.sock.settimeout(None)  # a merge or a flush takes as long as it takes
        return connection, prefix

    def call(self, method: str, request: Message) -> Message:
        """Makes a call, trying each of several servers for a while. A request id makes the retries safe."""
        headers = self._caller_headers() | {"Content-Type": "application/json", "Coppice-Request-Id": str(uuid.uuid4())}
        began = time.monotonic()
        first_sent: float | None = None
        while True:
            final = False
            try:
                connection, prefix = self._connect()
                if first_sent is None:
                    first_sent = time.monotonic()
                else:
                    headers["Coppice-Request-Age"] = str(int((time.monotonic() - first_sent) * 1000))
                with closing(connection), _connected():
                    connection.request("POST", f"{prefix}/coppice.v1.{method}", json.dumps(request), headers)
                    response = connection.getresponse()
                    if response.status != http.client.OK:
                        final = response.getheader("Coppice-Final") is not None
                        raise _failure(response)
                    answer: Message = json.load(response)
                    return answer
            except UnavailableError:
                if final or len(self._servers) < 2 or time.monotonic() - began > _FAILOVER_SECONDS:
                    raise
                self._servers = self._servers[1:] + self._servers[:1]
                time.sleep(0.05)

    def stream(self, method: str, requests: Iterable[Message]) -> Stream:
        """Starts a streaming call. It cannot be retried, so it goes to a server that has just answered a call."""
        if len(self._servers) > 1:
            self.call("NodeService/GetStatus", {})
        connection, prefix = self._connect()
        try:
            with _connected():
                connection.putrequest("POST", f"{prefix}/coppice.v1.{method}")
                sent = {"Content-Type": "application/connect+json", "Transfer-Encoding": "chunked"}
                for name, value in (self._caller_headers() | sent).items():
                    connection.putheader(name, value)
                connection.endheaders()
            _send(connection, requests)
            with _connected():
                if (response := connection.getresponse()).status != http.client.OK:
                    raise _failure(response)
                return Stream(connection, response)
        except BaseException:
            connection.close()
            raise

    def upgrade(self, path: str, protocol: str) -> socket.socket:
        """Returns a connection that has been upgraded to another protocol."""
        connection, prefix = self._connect()
        try:
            with _connected():
                asked = {"Connection": "Upgrade", "Upgrade": protocol}
                connection.request("GET", f"{prefix}/coppice.v1.{path}", headers=self._caller_headers() | asked)
                response = http.client.HTTPResponse(connection.sock)
                response.fp.close()
                response.fp = io.BufferedReader(socket.SocketIO(connection.sock, "rb"), buffer_size=1)
                with response:  # Its buffer is too small to take what the other end says first.
                    response.begin()
                    if response.status != http.client.SWITCHING_PROTOCOLS:
                        raise _failure(response)
            upgraded: socket.socket = connection.sock
            return upgraded
        except BaseException:
            connection.close()
            raise


def _send(connection: http.client.HTTPConnection, requests: Iterable[Message]) -> None:
    """Sends a stream's requests. It stops early if the server stops reading, and the response then says why."""

    def chunk(data: bytes) -> bool:
        try:
            connection.send(b"%x\r\n%s\r\n" % (len(data), data))
        except OSError:
            return False
        return True

    for request in requests:
        body = json.dumps(request).encode()
        if not chunk(_ENVELOPE.pack(0, len(body)) + body):
            return
    chunk(b"")
