// Drives sandboxes through E2B's JavaScript package.
const assert = require("node:assert/strict");
const { Sandbox, NotFoundError } = require("e2b");

async function main() {
  const timeoutMs = 900_000;
  let box = await Sandbox.create({ timeoutMs, metadata: { job: "a b&c" }, envs: { GREETING: "hello" } });
  const listed = await Sandbox.list({ query: { metadata: { job: "a b&c" } } }).nextItems();
  assert.deepEqual(listed.map((s) => s.sandboxId), [box.sandboxId]);
  assert.equal((await box.commands.run("echo $GREETING $USER")).stdout, "hello user\n");
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });

  let shown = "";
  const onData = (data) => (shown += Buffer.from(data));
  const terminal = await box.pty.create({ rows: 24, cols: 80, onData, timeoutMs: 0 });
  await box.pty.resize(terminal.pid, { rows: 30, cols: 100 });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /30 100/);

  await box.files.makeDir("src");
  let heard;
  const firstEvent = new Promise((resolve) => (heard = resolve));
  const watcher = await box.files.watchDir("src", heard, { timeoutMs: 0 });
  await box.files.write([{ path: "src/one", data: "1" }, { path: "src/empty", data: "" }]);
  assert.equal((await firstEvent).name, "one");
  await watcher.stop();
  assert.equal(await box.files.read("src/empty"), "");
  await assert.rejects(box.files.read("nothing"), NotFoundError);

  await box.pause();
  assert.equal(await box.isRunning(), false);
  box = await Sandbox.connect(box.sandboxId, { timeoutMs });
  await box.setTimeout(2 * timeoutMs);
  assert.ok((await box.getInfo()).endAt > Date.now() + timeoutMs);

  const snapshot = await box.createSnapshot();
  for (const copy of [await Sandbox.create(snapshot.snapshotId), ...(await box.fork())]) {
    assert.equal(await copy.files.read("src/one"), "1");
    await copy.kill();
  }
  assert.ok(await Sandbox.deleteSnapshot(snapshot.snapshotId));
  await box.kill();
  assert.equal(await box.isRunning(), false);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
