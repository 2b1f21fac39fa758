"""Drives sandboxes through E2B's Python package, in any version from 2.31.0 on."""

import time
import urllib.request

from e2b import (
    AuthenticationException,
    CommandExitException,
    FilesystemEventType,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    SandboxQuery,
    TimeoutException,
)


def failure(kind, call):
    try:
        call()
    except kind as raised:
        return raised
    raise AssertionError(f"no {kind.__name__} was raised")


assert "no template" in str(failure(SandboxException, lambda: Sandbox.create("nothing")))
failure(AuthenticationException, lambda: Sandbox.create(api_key="e2b_" + "0" * 40))
label = "a b&c=%/é"
box = Sandbox.create(timeout=900, metadata={"job": label}, envs={"GREETING": "hello"})
assert "does not support" in str(failure(SandboxException, box.get_metrics))
assert [s.sandbox_id for s in Sandbox.list(SandboxQuery(metadata={"job": label})).next_items()] == [box.sandbox_id]
assert Sandbox.list(SandboxQuery(metadata={"job": "other"})).next_items() == []

ran = box.commands.run("echo $GREETING $USER $PWD $(sudo id -u)")
assert (ran.stdout, ran.stderr) == ("hello user /home/user 0\n", "")
assert failure(CommandExitException, lambda: box.commands.run("exit 3", user="root")).exit_code == 3
failure(TimeoutException, lambda: box.commands.run("sleep 100", timeout=2))

terminal = box.pty.create(PtySize(rows=24, cols=80), timeout=0)
box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
shown = []
terminal.wait(on_pty=shown.append)
assert b"30 100" in b"".join(shown)

box.files.make_dir("src")
watcher = box.files.watch_dir("src")
large = bytes(range(256)) * 8192
assert box.files.write("src/large", large).path == "/home/user/src/large"
box.files.write_files([{"path": 'src/a/"one"', "data": "1"}, {"path": "src/two", "data": ""}])
assert box.files.read("src/large", format="bytes") == large
assert [(f.name, f.owner) for f in box.files.list("src/a")] == [('"one"', "user")]
assert urllib.request.urlopen(box.download_url('src/a/"one"')).read() == b"1"
failure(OSError, lambda: urllib.request.urlopen(box.download_url("src/two").replace("two", "large")))
failure(NotFoundException, lambda: box.files.read("nothing"))
while not (events := watcher.get_new_events()):
    time.sleep(0.1)
assert (events[0].name, events[0].type) == ("large", FilesystemEventType.CREATE)
watcher.stop()

upper = box.commands.run("tr a-z A-Z", background=True, stdin=True, timeout=0)
upper.disconnect()
box.pause()
assert not box.is_running()
box = Sandbox.connect(box.sandbox_id, timeout=900)
assert upper.pid in [p.pid for p in box.commands.list()]
rejoined = box.commands.connect(upper.pid)
box.commands.send_stdin(upper.pid, "still here")
box.commands.close_stdin(upper.pid)
assert rejoined.wait().stdout == "STILL HERE"

snapshot = box.create_snapshot()
copies = [Sandbox.create(snapshot.snapshot_id), *(box.fork() if hasattr(box, "fork") else [])]
assert Sandbox.delete_snapshot(snapshot.snapshot_id)
for copy in copies:
    assert copy.files.read('src/a/"one"') == "1"
    assert copy.kill()

mounting = Sandbox.create(volume_mounts={"/volume": "volume"})
mounting.files.write("/volume/file", "kept", user="root")
assert mounting.commands.run("cat /volume/file; stat -fc %T /volume").stdout.startswith("keptfuse")
assert mounting.kill()

box.set_timeout(1)
while Sandbox.list().next_items():
    time.sleep(0.2)
assert not box.is_running()
assert not box.kill()
