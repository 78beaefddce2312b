"""An HTTP server on loopback that counts what it sends, and misbehaves on request."""

import contextlib
import hashlib
import http.client
import http.server
import re
import socket
import struct
import threading
import time
from dataclasses import dataclass

STEP_BYTES = 1 << 16


@dataclass
class Fault:
    """`kind` is an HTTP status, or "drop", "reset", "stall" or "hold".

    The latter strike after so many bytes of the body, or with None before the reply. A stall
    lasts until the client leaves; a hold ends when `Server.release` is set.
    """

    kind: int | str
    after: int | None = None
    headers: tuple = ()
    body: bytes = b""


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    start: int = 0
    body: bytes = b""
    sent: int = 0
    fault: Fault | None = None
    """One that struck."""


class Server(http.server.ThreadingHTTPServer):
    """Serves {path: bytes or an HTTP status}, or is a proxy for the endpoint `upstream`.

    `etag` may be a function of a `Request`, which gives the headers that state the version.
    `faults` is a list, used up by the GET requests in turn, or a function of a `Request`. Without
    `length`, the end of a body is marked by "chunked" or by "close". `delay` is added to each
    request, and `rate` is the bytes a second of one link that all connections share.
    """

    request_queue_size = 128

    def __init__(
        self,
        files=None,
        *,
        upstream=None,
        faults=(),
        ranges=True,
        etag=True,
        head=True,
        framing="length",
        delay=0,
        rate=None,
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.upstream = files, upstream
        self.faults = faults if callable(faults) else list(faults)
        self.ranges, self.etag, self.head, self.framing = ranges, etag, head, framing
        self.delay, self.rate = delay, rate
        self.requests, self.connections = [], set()
        self.release = threading.Event()
        self._lock, self._link_free = threading.Lock(), 0.0
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()

    @property
    def gets(self):
        return [request for request in self.requests if request.method == "GET"]

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def hang_up(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.shutdown()
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # A forked child may hold it open.
        self.server_close()
        self.release.set()
        self.hang_up()
        self._thread.join()

    def __exit__(self, *args):
        self.stop()

    def next_fault(self, request):
        with self._lock:
            self.requests.append(request)
            if callable(self.faults):
                return self.faults(request)
            return self.faults.pop(0) if self.faults and request.method == "GET" else None

    def use_link(self, count):
        if self.rate:
            with self._lock:
                self._link_free = max(self._link_free, time.monotonic() - 0.01) + count / self.rate
                wait = self._link_free - time.monotonic()
            time.sleep(max(wait, 0))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.connections.discard(self.connection)

    def do_GET(self):
        request = Request(self.command, self.path, dict(self.headers))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        request.start = int(wanted[1]) if wanted else 0
        request.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.next_fault(request)
        time.sleep(self.server.delay)
        if fault and isinstance(fault.kind, int):
            request.fault = fault
            self._begin(fault.kind, [("Content-Length", len(fault.body)), *fault.headers])
            self.wfile.write(b"" if self.command == "HEAD" else fault.body)
            return
        if fault and fault.after is None:
            self._strike(request, fault)
        reply = self._forward(request) if self.server.upstream else self._look_up(request, wanted)
        with reply as (status, headers, chunks):
            self._begin(status, headers)
            if self.command != "HEAD":
                self._send(request, fault, chunks, ("Transfer-Encoding", "chunked") in headers)

    do_HEAD = do_PUT = do_DELETE = do_CONNECT = do_GET

    def _begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, request, fault, chunks, is_chunked):
        for chunk in chunks:
            cut = len(chunk) if not fault or request.fault else fault.after - request.sent
            self._write(request, chunk[:cut], is_chunked)
            if cut < len(chunk):
                self._strike(request, fault)
                self._write(request, chunk[cut:], is_chunked)
        if is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _write(self, request, data, is_chunked):
        if data:
            self.server.use_link(len(data))
            request.sent += len(data)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data) if is_chunked else data)

    def _strike(self, request, fault):
        request.fault = fault
        if fault.kind == "hold":
            self.server.release.wait()
            return
        if fault.kind == "stall":
            self.connection.recv(1)
        elif fault.kind == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        raise ConnectionAbortedError

    @contextlib.contextmanager
    def _forward(self, request):
        host = self.server.upstream.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(host)) as connection:
            connection.request(self.command, self.path, request.body or None, request.headers)
            reply = connection.getresponse()
            yield reply.status, reply.getheaders(), iter(lambda: reply.read(STEP_BYTES), b"")

    @contextlib.contextmanager
    def _look_up(self, request, wanted):
        server = self.server
        data = server.files.get(self.path, server.files.get(self.path.partition("?")[0], 404))
        if self.command == "PUT":
            server.files[self.path], data = request.body, 201
        elif self.command == "DELETE":
            data = 204 if server.files.pop(self.path, None) else 404
        elif self.command == "HEAD" and not server.head:
            data = 501
        elif server.ranges and wanted and not isinstance(data, int) and int(wanted[1]) >= len(data):
            data = 416
        if isinstance(data, int):
            yield data, [("Content-Length", 0)], []
            return
        status, headers, start, stop = 200, [], 0, len(data)
        if callable(server.etag):
            headers += server.etag(request)
        elif server.etag:
            headers.append(("ETag", f'"{hashlib.sha1(data).hexdigest()}"'))
        if server.ranges:
            headers.append(("Accept-Ranges", "bytes"))
        if server.ranges and wanted:
            status, start, stop = 206, int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            headers.append(("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}"))
        framings = {
            "length": ("Content-Length", stop - start),
            "chunked": ("Transfer-Encoding", "chunked"),
            "close": ("Connection", "close"),
        }
        headers.append(framings[server.framing])
        steps = range(start, stop, STEP_BYTES)
        yield status, headers, (data[at : min(at + STEP_BYTES, stop)] for at in steps)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve(files):
    """A plain server, without Range or ETag. Yields the base URL."""
    with Server(files, ranges=False, etag=False) as server:
        yield server.url
