"""These run against a real server, which is the `coppice` on the PATH."""

import io
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import coppicefs
import pytest


class Server:
    def __init__(self, data):
        self.data = data
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.client = coppicefs.connect(data=data)
        self.start()

    def start(self):
        self.process = subprocess.Popen(["coppice", "serve", "--data", self.data, "--listen", self.address])
        while self.process.poll() is None:
            try:
                self.client.disks()
                return
            except coppicefs.UnavailableError:
                time.sleep(0.01)
        pytest.fail("the server did not start")

    def stop(self, how):
        self.process.send_signal(how)
        self.process.wait()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_DATA", str(tmp_path / ("long" * 30)))
    server = Server(os.environ["COPPICE_DATA"])
    yield server
    server.stop(signal.SIGTERM)


@pytest.fixture
def disk(server):
    return server.client.create("work")


def names(state, path=""):
    return [file.name for file in state.files(path)]


def test_the_readme_runs(server, tmp_path, capsys):
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    (tmp_path / "readme.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    runpy.run_path(str(tmp_path / "readme.py"))
    assert capsys.readouterr().out == "['answer.txt', 'notes/plan.txt']\n42\n none\n"


def test_files_come_back_as_they_were_written(disk):
    large, odd = os.urandom(5 << 20), "dir/new\nline é"
    disk.write("/large", io.BytesIO(large))
    disk.write(Path(odd), "text")
    disk.write("empty", b"")
    saved = disk.checkpoint()
    disk.remove(odd)
    assert (saved.read_bytes("large"), saved.read_text(odd), disk.read_bytes("empty")) == (large, "text", b"")
    assert (names(disk), names(disk, "dir")) == (["dir", "empty", "large"], [])
    assert [(change.change, change.path) for change in saved.diff(disk)] == [("removed", odd)]
    with pytest.raises(coppicefs.NotFoundError, match="missing"):
        disk.read_bytes("missing")
    refusals = {"dir": "directory", "new/": "directory", "../up": "'..'", "large/x": "large", ".coppice/x": "read-only"}
    for path, why in refusals.items():
        with pytest.raises(coppicefs.CoppiceError, match=why):
            disk.write(path, large)


def test_a_source_that_fails_halfway_writes_nothing(disk):
    class Failing(io.BytesIO):
        def read(self, n):
            if self.tell() > n:
                raise FileNotFoundError("mine")
            return super().read(n)

    disk.write("f", "old")
    with pytest.raises(FileNotFoundError, match="mine"):
        disk.write("f", Failing(bytes(9 << 20)))
    assert disk.read_text("f") == "old"


def test_a_deleted_disk_and_a_deleted_checkpoint_come_back(server, disk):
    client = server.client
    disk.write("f", "old")
    disk.checkpoint("c").delete()
    disk.delete()
    client.create("work", labels={"k": "v"}).delete()
    client.create("work").delete(purge=True)
    first, second = client.deleted()
    assert (client.deleted("k=v"), first.restorable_until - first.deleted) == ([second], timedelta(days=1))
    old = client.restore("work", id=first.id, rename="old")
    assert [entry.ref for entry in client.deleted()] == ["old@c", "work"]
    assert old.restore_checkpoint("c").read_text("f") == "old"
    client.purge("work")
    with pytest.raises(coppicefs.NotFoundError):
        client.restore("work")


def test_an_attempt_admits_its_own_writes_and_refuses_other_callers(server, disk):
    script = "import coppicefs; coppicefs.connect().disk('work').write('child', '')"
    with ThreadPoolExecutor() as pool, disk.attempt() as attempt:
        server.client.disk("work").write("same-client", "")
        pool.submit(disk.write, "same-object", "").result()
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"COPPICE_TRY": attempt.key}, check=True)
        with pytest.raises(coppicefs.UnavailableError, match="a try is running"):
            coppicefs.connect().disk("work").write("other-client", "")
        with pytest.raises(coppicefs.UnavailableError, match="a try is running"):
            pool.submit(server.client.disk("work").remove, "child").result()
    subprocess.run(["coppice", "try", "work", "--", sys.executable, "-c", script], check=True)
    assert names(disk) == ["child", "same-client", "same-object"]


def test_a_merge_raises_its_conflicts_and_can_be_undone(server, disk):
    disk.write("f", "base\n")
    one, two = disk.branches("try", 2, labels={"task": "7"}, ttl=timedelta(hours=1))
    assert server.client.disks("task=7") == [one, two]
    one.write("f", "one\n")
    two.write("f", "two\n")
    merge = disk.merge(one)
    with pytest.raises(coppicefs.MergeConflictError) as raised:
        disk.merge(two)
    assert raised.value.conflicts == [coppicefs.Conflict("f", "modified", "modified")]
    assert disk.diff(two, patch=True)[0].patch.endswith("-one\n+two\n")
    disk.merge(two, prefer="theirs")
    assert disk.rollback(merge.saved).read_text("f") == "two\n"
    assert disk.read_text("f") == "base\n"
    two.set(unlabel="task", ttl=0)
    assert (two.status().disk.labels, two.status().disk.expires) == ({}, None)
    assert disk.checkpoint(if_changed=True) == disk.at(merge.saved)


def test_a_merge_names_whole_paths(disk):
    disk.write("top/in/both", "base")
    (other,) = disk.branches("other", 1)
    other.write("top/in/both", "theirs")
    other.write("top/new/file", "theirs")
    disk.write("top/in/both", "ours")
    merge = disk.merge(other, prefer="ours")
    assert [conflict.path for conflict in merge.conflicts] == ["top/in/both"]
    assert [change.path for change in merge.changes] == ["top/new", "top/new/file"]


def test_an_attempt_keeps_all_or_nothing(disk):
    with disk.attempt() as attempt:
        disk.write("kept", "x")
        attempt.mark_good()
    assert disk.at(attempt.result.after).info.good
    with pytest.raises(ZeroDivisionError), disk.attempt() as attempt:
        disk.write("half", "x")
        with pytest.raises(coppicefs.BusyError, match="another try"), disk.attempt():
            pass
        disk.write("half", str(1 / 0))
    assert (names(disk), names(disk.at(attempt.result.after))) == (["kept"], ["half", "kept"])
    assert disk.status().since_good == coppicefs.Tally(0, 0, 0, 0, 0, False)


def test_an_attempt_is_rolled_back_when_its_process_dies(disk):
    script = """if True:
        import coppicefs, os
        disk = coppicefs.connect().disk("work")
        with disk.attempt("doomed"):
            disk.write("half", "x")
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    while (status := disk.status()).running_try:
        time.sleep(0.01)
    interrupted = status.last_session.interrupted_try
    assert (interrupted.command, interrupted.outcome, names(disk)) == ("doomed", "crash", [])


def test_an_attempt_writes_no_more_once_its_server_has_died(server, disk):
    with pytest.raises(coppicefs.AttemptLostError), disk.attempt():
        disk.write("first", "x")
        server.stop(signal.SIGKILL)
        server.start()
        disk.write("second", "x")
    assert names(disk) == []


def test_a_token_reaches_its_own_disk_past_a_server_that_is_down(server, disk):
    server.client.create("other")
    token = subprocess.check_output(["coppice", "token", "create", "--disk", "work"], text=True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = coppicefs.connect(f"http://127.0.0.1:{deaf.getsockname()[1]}, http://{server.address}/", token=token)
        mine = client.disk("work")
    with mine.attempt():
        mine.write("f", "x")
    assert disk.read_text("f") == "x"
    with pytest.raises(coppicefs.DeniedError):
        client.disk("other")
    with pytest.raises(coppicefs.DeniedError):
        coppicefs.connect(f"http://{server.address}", token="wrong").create("new").write("f", "x")
    with pytest.raises(ValueError, match="in the clear"):
        coppicefs.connect("http://coppice.invalid", token=token)


def test_a_merge_combines_lines_and_a_watch_hears_of_it(disk):
    disk.write("both", "1\n2\n3\n")
    draft = disk.branch("draft")
    for state, text in ((disk, "one\n2\n3\n"), (draft, "1\n2\nthree\n")):
        state.write("both", text)
        state.write("clash", state.name)
    with disk.watch() as events:
        merged = disk.merge(draft, ours_at="clash")
        event = next(events)
    assert (event.path, disk.read_text("both")) == ("both", "one\n2\nthree\n")
    assert [(c.path, c.resolution) for c in merged.conflicts] == [("clash", "ours")]
    disk.write("later", "")
    with disk.watch(cursor=event.cursor) as events:
        assert next(events).path == "later"


def test_diffs_searches_and_space_find_what_was_written(server, disk):
    disk.write(".gitignore", "build")
    start = disk.checkpoint()
    disk.write("src/a.py", "first\nneedle\n")
    disk.write("build/a.py", "needle")
    disk.write("lib/site-packages/six-1.17.dist-info/RECORD", os.urandom(1 << 20))
    assert [c.path for c in start.diff(disk, paths=["src", "build"], gitignore=True)] == ["src", "src/a.py"]
    summary = start.summarize(disk)
    assert sorted(summary.directories) == ["build", "lib", "src"]
    assert [(p.name, p.old_version, p.version) for p in summary.packages] == [("six", None, "1.17")]
    assert [(m.path, m.line) for m in disk.search("ne+dle")] == [("src/a.py", 2)]
    assert server.client.space()["work"] > 1 << 20


def test_a_run_has_the_commands_output_and_status(disk, tmp_path):
    disk.write("file", "text")
    done = disk.run(["sh", "-c", "cat file; exit 3"], at=tmp_path / "view", capture_output=True)
    assert (done.stdout, done.returncode) == (b"text", 3)


def test_dpkgs_and_npms_packages_are_named_and_an_unfinished_one_is_flagged(disk):
    entry = "Package: {}\nStatus: install ok {}\nVersion: {}\n\n".format
    disk.write("var/lib/dpkg/status", entry("curl", "installed", 1) + entry("vim", "installed", 9))
    start = disk.checkpoint()
    disk.write("var/lib/dpkg/status", entry("curl", "installed", 2))
    disk.write("node_modules/@scope/left/package.json", '{"version": "3.0.0"}')
    assert {(p.manager, p.name, p.old_version, p.version) for p in start.summarize(disk).packages} == {
        ("dpkg", "curl", "1", "2"),
        ("dpkg", "vim", "9", None),
        ("npm", "@scope/left", None, "3.0.0"),
    }
    disk.write("var/lib/dpkg/status", entry("curl", "half-configured", 2))
    assert "curl is half-configured" in [install.sign for install in disk.status().unfinished_installs]


def test_a_disk_is_pushed_once_and_then_at_an_interval(server, disk, tmp_path):
    other = Server(str(tmp_path / "other"))
    try:
        made = subprocess.check_output(["coppice", "--data", other.data, "token", "create"], text=True)
        receiver = coppicefs.Receiver(f"http://{other.address}", token=made.strip())
        assert receiver.token not in repr(receiver)
        disk.write("file", content := os.urandom(1 << 20))
        assert disk.push(receiver, name="copy", every="1h").sent_bytes > len(content)
        assert other.client.disk("copy").read_bytes("file") == content
        [copy] = server.client.standing_copies()
        assert (copy.name, copy.every, copy.lag, copy.fault) == ("copy", timedelta(hours=1), timedelta(), None)
        disk.stop_pushing(receiver.url)
        assert disk.status().standing_copies == []
        with pytest.raises(coppicefs.DeniedError, match="the receiver refused"):
            disk.push(coppicefs.Receiver(receiver.url, token="wrong"))
    finally:
        other.stop(signal.SIGTERM)
