"""Drives a sandbox through the Python package. It is given the guest's folder."""

import io
import sys
import time

import coppicefs
import pytest

client = coppicefs.connect()
guest = {"runtime": "qemu", "kernel": f"{sys.argv[1]}/vmlinuz", "initrd": f"{sys.argv[1]}/initrd"}
with pytest.raises(coppicefs.NotFoundError):
    client.create_sandbox("py", "nothing", **guest)
box = client.create_sandbox("py", client.disk("base"), **guest, memory=128 << 20, allow="pypi", idle=4)

assert box.exec("tr a-z A-Z; echo $X $PWD >&2; exit 3", input="one", env={"X": "a b"}, dir="/tmp") == (
    coppicefs.Completed(3, False, b"ONE", b"a b /tmp\n")
)
large, streamed = bytes(range(256)) * 8192, io.BytesIO()
assert box.exec(["cat"], input=io.BytesIO(large), stdout=streamed).stdout == b""
assert streamed.getvalue() == large
assert box.exec(["true"], input=large * 8).status == 0
with pytest.raises(TypeError):
    box.exec(["cat"], input=io.StringIO("text"))
assert box.exec("sleep 100", timeout=0.2).timed_out

box.set_rules(["example.com"])
box.allow("https://Example.org/")
box.allow("*.com")
with pytest.raises(coppicefs.CoppiceError, match="would still allow"):
    box.revoke("example.com")
box.revoke("example.com", "*.com")
box.set_secret("example.org", "X-Key", "12345678")
assert box.exec("wget -q http://example.com").status == 1
egress = box.egress()
assert (egress.allow, egress.secrets) == (["example.org"], [coppicefs.Secret("example.org:443", "X-Key", False)])
assert [(d.target, d.allowed) for d in egress.decisions] == [("example.com:80", False)]

assert box.exec("echo kept > /run/file; sleep 5").status == 0  # a command keeps it from being idle
while box.status().state != "paused":
    time.sleep(0.1)
assert "idle for 4s" in box.status().report.detail
(child,) = box.forks("child", 1)
assert child.exec("cat /run/file; hostname").stdout == b"kept\nchild-1\n"
assert (child.status().report.source, child.egress().secrets) == ("py", egress.secrets)
assert box.resume().report.processes == "kept"

shell = child.spawn(["sh"], terminal=(24, 80))
shell.resize(30, 100)
shell.write("stty size; exit 4\n")
assert shell.wait().status == 4
assert b"30 100" in shell.wait().stdout
upper = child.spawn("tr a-z A-Z", input=True)
upper.write("one")
assert (upper.pid, None) in [(c.pid, c.status) for c in child.commands()]
upper.close_input()
assert upper.wait().stdout == b"ONE"

child.files.mkdir("/srv")
with child.files.watch("/srv") as changes:
    child.files.write("/srv/a/large", large)
    assert next(changes) == coppicefs.GuestChange("create", "a")
child.files.move("/srv/a/large", "/srv/large")
assert child.files.read("/srv/large") == large
assert [(f.path, f.kind) for f in child.files.list("/srv")] == [("/srv/a", "directory"), ("/srv/large", "file")]
child.files.remove("/srv")
with pytest.raises(coppicefs.NotFoundError):
    child.files.stat("/srv")

with pytest.raises(coppicefs.CoppiceError, match="nothing is listening"):
    child.connect(7000)
greeter = child.spawn("nc -ll -p 7000 -e sh -c 'echo hello; cat'")
child.exec("until netstat -ltn | grep -q :7000; do sleep 0.1; done")
with child.connect(7000) as connection, connection.makefile("rb") as lines:
    connection.sendall(b"again\n")
    assert (lines.readline(), lines.readline()) == (b"hello\n", b"again\n")
greeter.kill()
assert greeter.wait().status == 143

assert child.checkpoint("clean") == "clean"
assert child.exec("rm /run/file; false", attempt=True).status == 1
assert child.exec("rm /run/file").status == 0
assert child.rollback().report.event == "rolled_back"
child.delete_checkpoint("clean")

client.set_sandbox_limits(cpus=8)
limits, used = client.sandbox_limits()
assert limits == coppicefs.SandboxResources(0, 8, 0)
assert used.memory == used.sandboxes * (128 << 20) > 0

assert child.save_template("saved") == client.templates()[0]
project, workspace = client.create("project"), coppicefs.Workspace("project", "/work")
unnamed = client.create_sandbox(template="saved", env={"X": "set"}, workspaces=[workspace])
assert unnamed.status().workspaces == (workspace,)
project.write("question", "six")
assert unnamed.exec("cp /work/question /work/answer").status == 0
assert project.read_text("answer") == "six"
assert unnamed.exec("cat /run/file; echo $X").stdout == b"kept\nset\n"
assert unnamed.egress().secrets == []
unnamed.delete()
project.delete()
client.delete_template("saved")
assert box.stop().report.processes == "lost"
assert [s.name for s in client.sandboxes()] == ["child-1", "py"]
child.delete()
box.delete()
assert [d.ref for d in client.disks()] == ["base"]

busy = client.create_sandbox("busy", "base", **guest, memory=128 << 20, session_limit=2)
with pytest.raises(coppicefs.CoppiceError, match="session limit of 2s"):
    busy.exec("sleep 1000")
assert (busy.status().state, busy.status().report.processes) == ("paused", "kept")
