package main

import (
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/testutil/launch"
)

// receiver is a second server, which takes pushes on loopback.
type receiver struct {
	*run
	to *coppicev1.Receiver
}

// startReceiver starts a receiver, which the caller must stop.
func (r *run) startReceiver() receiver {
	other := &run{ctx: r.ctx, dir: r.path("receiver"), program: r.program}
	check(os.Mkdir(other.dir, 0o755))
	address := must(launch.FreeAddress())
	other.start("--listen", address)
	token := must(other.CreateToken(r.ctx, &coppicev1.CreateTokenRequest{})).GetSecret()
	return receiver{other, &coppicev1.Receiver{Url: "http://" + address, Token: token}}
}

func (r *run) push(disk string, to receiver) (sentBytes float64) {
	return float64(must(r.PushTo(r.ctx, &coppicev1.PushRequest{Ref: disk, To: to.to}, nil)).GetSentBytes())
}

// firstPushes compares a push of a whole disk with an export that is piped to an import over the same connection.
func firstPushes(r *run) {
	r.start()
	other := r.startReceiver()
	defer func() { check(other.Stop()) }()

	check(os.Mkdir(r.path("large"), 0o755))
	large := must(os.Create(r.path("large/file")))
	size := must(io.CopyN(large, rand.Reader, scaled[int64](1<<30) / *shrink))
	check(large.Close())
	r.coppice("create", "large", "--from", r.path("large"))
	archive := r.sourceArchive()
	r.coppice("create", "source", "--from", archive)

	for _, d := range []struct{ name, what string }{
		{"large", "one file of " + mib.show(float64(size))},
		{"source", "Go's source"},
	} {
		used := float64(must(r.GetDisk(r.ctx, &coppicev1.GetDiskRequest{Name: d.name})).GetDisk().GetUsed())
		timed := func(send func()) func(int) float64 {
			return func(int) float64 {
				defer other.discard(d.name)
				r.flush()
				syncHost()
				return seconds(send)
			}
		}
		took := interleave(*rounds, timed(func() { r.push(d.name, other) }), timed(func() {
			r.exec("bash", "-o", "pipefail", "-c",
				`"$0" --data "$1" export "$2" - | "$0" --server "$3" --token "$4" create "$2" --from -`,
				r.program, r.DataDir, d.name, other.to.GetUrl(), other.to.GetToken())
		}))
		figure{"First push of " + d.what, mibPerSec, took[0].per(used), "export piped to create", took[1].per(used)}.
			withoutTarget()
	}
}

// secondPushes measures pushes of a few changes, to a receiver that has the rest of the disk.
func secondPushes(r *run) {
	const pushRounds = 21
	small, large := r.populate()
	other := r.startReceiver()
	defer func() { check(other.Stop()) }()
	for _, d := range []populated{small, large} {
		r.mount(d.name)
		took := seconds(func() { r.push(d.name, other) })
		if d == large {
			figure{name: "First push of " + scaledText(million) + " empty files", unit: secs, ours: once(took)}.
				withoutTarget()
		}
	}
	other.flush()
	syncHost()

	var sent samples
	changeAndPush := func(d populated) func(int) float64 {
		return func(round int) float64 {
			for i := range changedFiles { // Files with the same text would compress.
				r.rewrite(d.name, d, round*changedFiles+i, 1, randomText(block))
			}
			return seconds(func() {
				if bytes := r.push(d.name, other); d == large {
					sent = append(sent, bytes)
				}
			})
		}
	}
	took := interleave(pushRounds, changeAndPush(small), changeAndPush(large))
	among := fmt.Sprintf("%d files among %s", changedFiles, scaledText(million))
	figure{"Second push of " + among, ms, took[1], "among 1,000", took[0]}.ratioAtMost(1.3)
	figure{"Bytes to push " + among, kib, sent, "the changed bytes", once(changedFiles * block)}.ratioAtMost(1.2)

	r.pushOverwrites(other)
}

// pushOverwrites measures the bytes that it takes to push scattered writes to one large file, as a database makes.
func (r *run) pushOverwrites(other receiver) {
	const size, writes = 256 << 20, 1000
	file := must(os.Create(filepath.Join(r.mountNew("database"), "file")))
	defer file.Close()
	must(io.CopyN(file, rand.Reader, size))
	r.push("database", other)
	sent := interleave(*rounds, func(round int) float64 {
		for i := range writes {
			page := (round + i*7919) % (size / block)
			must(file.WriteAt([]byte(randomText(block)), int64(page)*block))
		}
		return r.push("database", other)
	})
	figure{"Bytes to push 1,000 scattered writes of 4 KiB", kib, sent[0], "the changed bytes", once(writes * block)}.
		ratioAtMost(1.2)
}

// randomText returns bytes that cannot be compressed.
func randomText(size int) string {
	return string(must(io.ReadAll(io.LimitReader(rand.Reader, int64(size)))))
}
