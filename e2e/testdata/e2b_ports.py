"""Starts a web server in a sandbox, tries a WebSocket, and prints the sandbox's id and its traffic access token."""

import socket
import time
import urllib.error
import urllib.request

from e2b import Sandbox

# It answers a request for an upgrade by repeating a line, which is all of a WebSocket that a proxy sees.
SERVER = """
import http.server

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        assert "E2b-Traffic-Access-Token" not in self.headers
        if self.headers["Upgrade"]:
            self.wfile.write(b"HTTP/1.1 101 OK\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
            self.wfile.write(self.rfile.readline())
        else:
            self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: 5\\r\\n\\r\\nhello")

http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


def serve(**options):
    box = Sandbox.create(timeout=3600, **options)
    box.files.write("server.py", SERVER)
    box.commands.run("python3 server.py", background=True, timeout=0).disconnect()
    return box


def get(box, headers):
    host = box.get_host(8000)
    request = urllib.request.Request(f"http://127.0.0.1:{host.split(':')[1]}", headers={"Host": host, **headers})
    while True:
        try:
            return urllib.request.urlopen(request).read()
        except urllib.error.HTTPError as refusal:
            if b"not open" not in refusal.read():
                raise
            time.sleep(0.2)


box, public = serve(), serve(network={"allow_public_traffic": True})
assert get(public, {}) == b"hello"
public.kill()
token = box.traffic_access_token
assert get(box, {"E2b-Traffic-Access-Token": token}) == b"hello"

envd = box.get_host(49983)
by_name = {"Host": envd, "X-Access-Token": box._envd_access_token}
address = f"http://127.0.0.1:{envd.split(':')[1]}/files?path=server.py"
assert urllib.request.urlopen(urllib.request.Request(address, headers=by_name)).read() == SERVER.encode()

host = box.get_host(8000)
with socket.create_connection(("127.0.0.1", int(host.split(":")[1]))) as connection:
    headers = f"Host: {host}\r\nE2b-Traffic-Access-Token: {token}\r\nConnection: Upgrade\r\nUpgrade: websocket"
    connection.sendall(f"GET / HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    lines = connection.makefile("rb")
    assert b" 101 " in lines.readline()
    while lines.readline().strip():
        pass
    connection.sendall(b"frame\n")
    assert lines.readline() == b"frame\n"

print(box.sandbox_id, token)
