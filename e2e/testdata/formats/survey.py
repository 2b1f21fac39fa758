"""Prints all that a server holds. It is also a program written against a release, so change it only to add to it."""

import hashlib
import json
import os
import stat
import subprocess
import sys
from pathlib import Path


def coppice(*args):
    done = subprocess.run(["coppice", "--json", *args], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def show(what, value, fields):
    print(what, *(f"{name}={value[name]}" for name in fields.split()))


def data_of(path):
    with path.open("rb", buffering=0) as f:
        end = 0
        while True:
            try:
                start = f.seek(end, os.SEEK_DATA)
            except OSError:
                return
            end = f.seek(start, os.SEEK_HOLE)
            yield f"{start}+{end - start}:{hashlib.sha256(os.pread(f.fileno(), end - start, start)).hexdigest()[:16]}"


def describe(path, timed):
    s = path.lstat()
    facts = [stat.filemode(s.st_mode), s.st_uid, s.st_gid, s.st_rdev]
    if stat.S_ISREG(s.st_mode):
        facts += [s.st_nlink, s.st_size, s.st_mtime_ns if timed else "-", *data_of(path)]
        facts += [f"{name}={os.getxattr(path, name)}" for name in sorted(os.listxattr(path))]
    elif stat.S_ISLNK(s.st_mode):
        facts.append(path.readlink())
    return " ".join(map(str, [ascii(str(path.relative_to("surveyed"))), *facts]))


def walk(tenant, ref, timed):
    coppice("--tenant", tenant, "mount", ref, "surveyed", "--read-only")
    lines = [describe(path, timed) for path in sorted(Path("surveyed").rglob("*"))]
    coppice("unmount", "surveyed")
    many = [line for line in lines if line.startswith("'many/")]
    for line in lines:
        if line not in many:
            print("   ", line)
    if many:
        print("   ", len(many), "in many:", hashlib.sha256("".join(many).encode()).hexdigest()[:16])


for tenant in coppice("tenant", "ls")["tenants"]:
    name = tenant["name"]
    show("tenant", tenant, "name quota")
    for token in coppice("--tenant", name, "token", "ls")["tokens"]:
        show("token", token, "id read_only admin")
    for disk in coppice("--tenant", name, "ls")["disks"]:
        if disk["name"] == "late":
            continue
        show("disk", disk, "name kind size created")
        timed = disk["kind"] == "files" and disk["name"] != "view"
        walk(name, disk["name"], timed)
        for checkpoint in coppice("--tenant", name, "log", disk["name"])["checkpoints"]:
            if checkpoint["ref"].startswith(disk["name"] + "@"):
                show("checkpoint", checkpoint, "ref created good message labels")
                walk(name, checkpoint["ref"], timed)

print(
    "a token's disks:",
    *(disk["name"] for disk in coppice("--token", Path("reader.token").read_text().strip(), "ls")["disks"]),
)
print(
    "changes:",
    *(
        c["change"] + ":" + c["path"]
        for c in coppice("diff", "work@first", "work")["changes"]
        if "many/" not in c["path"]
    ),
)
show("report", coppice("status", "work"), "last_good")
show("sandbox", coppice("sandbox", "status", "box"), "name state runtime memory machine_disk")
print("egress", *coppice("sandbox", "egress", "box")["allow"])
sys.stdout.flush()
subprocess.check_call([sys.executable, Path(__file__).with_name("objects.py"), "describe"])
