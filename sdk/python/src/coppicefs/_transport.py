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
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple, TypeVar
from urllib.parse import SplitResult, urlsplit

from ._errors import CoppiceError, UnavailableError, from_wire
from ._results import Message

_CONNECT_SECONDS = 5
_FAILOVER_SECONDS = 30
_ROUTE_CONNECT_SECONDS = 1
_ROUTE_IGNORED_SECONDS = 30
_MAX_HOPS = 6
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_T = TypeVar("_T")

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


class _WrongWay(Exception):
    """A request has had no effect, since its route was stale or it was redirected. There is another way to try."""

    def __init__(self, refusal: CoppiceError) -> None:
        self.refusal = refusal


def _on_any_route(attempt: Callable[[], _T]) -> _T:
    for _ in range(_MAX_HOPS - 1):
        with suppress(_WrongWay):
            return attempt()
    try:
        return attempt()
    except _WrongWay as wrong:
        raise wrong.refusal from None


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


class _Way(NamedTuple):
    """An open connection, the path that the API is under, and whether it leads to a route that was learnt."""

    connection: http.client.HTTPConnection
    prefix: str
    learnt: bool = False


class Transport:
    """Calls the given servers, or in a fleet the cluster that they have said serves the caller's tenant."""

    def __init__(self, data: str, server: str, headers: dict[str, str], ca: str | None, insecure: bool) -> None:
        self._data, self._headers, self._ca, self._insecure = data, headers, ca, insecure
        self._servers = [_server_url(text, insecure) for text in server.replace(",", " ").split()]
        self._route: list[SplitResult] = []
        self._unreachable: dict[SplitResult, float] = {}  # when each URL of a route last failed
        self._answered = False
        if any(url.scheme == "https" for url in self._servers):
            _ = self._tls  # reports a bad CA file at once

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._ca)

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

    def _connection_to(self, url: SplitResult, timeout: float) -> http.client.HTTPConnection:
        if url.scheme == "https":
            return http.client.HTTPSConnection(url.netloc, timeout=timeout, context=self._tls)
        return http.client.HTTPConnection(url.netloc, timeout=timeout)

    def _connect(self, routed: bool = True) -> _Way:
        for url in self._route if routed else []:
            try:
                return _Way(_opened(self._connection_to(url, _ROUTE_CONNECT_SECONDS)), url.path, learnt=True)
            except OSError:
                self._unreachable[url] = time.monotonic()
                self._route = [other for other in self._route if other != url]
        connection: http.client.HTTPConnection = _SocketConnection(self._data)
        prefix, where = "", f"in {self._data}; start one with 'coppice serve'"
        if self._servers:
            url = self._servers[0]
            connection, prefix, where = self._connection_to(url, _CONNECT_SECONDS), url.path, f"at {url.geturl()}"
        try:
            return _Way(_opened(connection), prefix)
        except OSError as cause:
            raise UnavailableError(f"no server answers {where} ({cause})", "unavailable") from cause

    def _safe_urls(self, route: str) -> Iterator[SplitResult]:
        """Yields the URLs of a route that protect the token as well as the given servers do."""
        for text in route.split(",") if self._servers else []:
            with suppress(ValueError):
                url, given = _server_url(text, self._insecure), self._servers[0]
                in_clear = url.scheme == "http" and given.scheme == "https"
                elsewhere = _is_loopback(url.hostname or "") and not _is_loopback(given.hostname or "")
                if not in_clear and not elsewhere and url.port != 0:
                    yield url

    def _check(self, way: _Way, response: http.client.HTTPResponse, wanted: int = http.client.OK) -> None:
        """Learns any route in a response, and raises its error unless it has the wanted status."""
        redirected = response.status == http.client.TEMPORARY_REDIRECT
        if route := response.getheader("Coppice-Route"):
            since = time.monotonic() - (0 if redirected else _ROUTE_IGNORED_SECONDS)
            self._route = [url for url in self._safe_urls(route) if self._unreachable.get(url, since) <= since]
        if way.learnt and (response.status == http.client.UNAUTHORIZED or response.getheader("WWW-Authenticate")):
            self._route = []
            raise _WrongWay(_failure(response))
        if redirected and self._route:
            raise _WrongWay(_failure(response))
        if response.status != wanted:
            raise _failure(response)
        self._answered = True

    def call(self, method: str, request: Message) -> Message:
        """Makes a call, trying each of several servers for a while. A request id makes the retries safe."""
        headers = self._caller_headers() | {"Content-Type": "application/json", "Coppice-Request-Id": str(uuid.uuid4())}
        began = time.monotonic()
        first_sent: float | None = None
        final = learnt = False

        def attempt() -> Message:
            nonlocal first_sent, final, learnt
            final = learnt = False
            way = self._connect(routed=method not in ("NodeService/Mount", "NodeService/Unmount"))
            learnt = way.learnt
            if first_sent is None:
                first_sent = time.monotonic()
            else:
                headers["Coppice-Request-Age"] = str(int((time.monotonic() - first_sent) * 1000))
            with closing(way.connection), _connected():
                way.connection.request("POST", f"{way.prefix}/coppice.v1.{method}", json.dumps(request), headers)
                response = way.connection.getresponse()
                final = response.getheader("Coppice-Final") is not None
                self._check(way, response)
                answer: Message = json.load(response)
                return answer

        while True:
            try:
                return _on_any_route(attempt)
            except UnavailableError:
                if learnt and not final:
                    self._route = []
                can_go_back = learnt and not method.startswith("SandboxService/")  # which has no receipts
                if final or (len(self._servers) < 2 and not can_go_back):
                    raise
                if time.monotonic() - began > _FAILOVER_SECONDS:
                    raise
                self._servers = self._servers[1:] + self._servers[:1]
                time.sleep(0.05)

    def stream(self, method: str, requests: Iterable[Message]) -> Stream:
        """Starts a streaming call. It cannot be retried, so it goes to a server that has answered another call."""
        if isinstance(requests, list) and len(self._servers) < 2:
            return _on_any_route(lambda: self._start_stream(method, requests))
        if len(self._servers) > 1 or (self._servers and not self._answered):
            self.call("NodeService/GetStatus", {})
        try:
            return self._start_stream(method, requests)
        except _WrongWay as wrong:
            raise UnavailableError("the tenant has just moved; try again", "unavailable") from wrong.refusal

    def _start_stream(self, method: str, requests: Iterable[Message]) -> Stream:
        way = self._connect()
        connection = way.connection
        try:
            with _connected():
                connection.putrequest("POST", f"{way.prefix}/coppice.v1.{method}")
                sent = {"Content-Type": "application/connect+json", "Transfer-Encoding": "chunked"}
                for name, value in (self._caller_headers() | sent).items():
                    connection.putheader(name, value)
                connection.endheaders()
            _send(connection, requests)
            with _connected():
                self._check(way, response := connection.getresponse())
                return Stream(connection, response)
        except BaseException:
            connection.close()
            raise

    def upgrade(self, path: str, protocol: str) -> socket.socket:
        """Returns a connection that has been upgraded to another protocol."""
        return _on_any_route(lambda: self._upgrade(path, protocol))

    def _upgrade(self, path: str, protocol: str) -> socket.socket:
        way = self._connect()
        connection = way.connection
        try:
            with _connected():
                asked = {"Connection": "Upgrade", "Upgrade": protocol}
                connection.request("GET", f"{way.prefix}/coppice.v1.{path}", headers=self._caller_headers() | asked)
                response = http.client.HTTPResponse(connection.sock)
                response.fp.close()
                response.fp = io.BufferedReader(socket.SocketIO(connection.sock, "rb"), buffer_size=1)
                with response:  # Its buffer is too small to take what the other end says first.
                    response.begin()
                    self._check(way, response, http.client.SWITCHING_PROTOCOLS)
            upgraded: socket.socket = connection.sock
            return upgraded
        except BaseException:
            connection.close()
            raise


def _opened(connection: http.client.HTTPConnection) -> http.client.HTTPConnection:
    try:
        connection.connect()
    except OSError:
        connection.close()
        raise
    connection.sock.settimeout(None)  # a merge or a flush takes as long as it takes
    return connection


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
