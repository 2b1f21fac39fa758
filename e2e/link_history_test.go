//go:build e2e

package e2e

import (
	"cmp"
	"crypto/sha256"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
)

var linkSeed = flag.Uint64("link-seed", 1, "the seed of the random history on linked disks")

func nodeText(mode uint32, content string) string {
	return fmt.Sprintf("%o %d %.6x", mode, len(content), sha256.Sum256([]byte(content)))
}

// fingerprint describes every path below a directory.
func (s linkedSite) fingerprint(dir string, withTimes bool) map[string]string {
	nodes := map[string]string{}
	require.NoError(s.t, fs.WalkDir(os.DirFS(s.path(dir)), ".", func(name string, e fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		info, content := must(e.Info()), ""
		if info.Mode().IsRegular() {
			content = string(must(os.ReadFile(s.path(dir + "/" + name))))
		} else if !info.IsDir() {
			content = must(os.Readlink(s.path(dir + "/" + name)))
		}
		nodes[name] = nodeText(info.Sys().(*syscall.Stat_t).Mode, content)
		if withTimes && !info.IsDir() {
			nodes[name] += info.ModTime().String()
		}
		return nil
	}))
	return nodes
}

// bucketFingerprint is like fingerprint, for the bucket's objects as the manual's rules map them to paths.
func (s linkedSite) bucketFingerprint() map[string]string {
	nodes := map[string]string{}
	for _, key := range s.store.keys(s.prefix + "/") {
		o, name := s.store.get(key), path.Clean(strings.TrimPrefix(key, s.prefix+"/"))
		mode, _ := strconv.Atoi(o.metadata["mode"])
		nodes[name] = nodeText(cmp.Or(uint32(mode), syscall.S_IFREG|0o644), o.content)
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			nodes[dir] = cmp.Or(nodes[dir], nodeText(syscall.S_IFDIR|0o755, ""))
		}
	}
	return nodes
}

// randomHistory makes the same random changes to a linked disk and to a folder on the host. It kills the server in the
// middle of write-back, and reads no checkpoint until the end.
func (s linkedSite) randomHistory() {
	rng := rand.New(rand.NewPCG(*linkSeed, 0))
	for i := range 40 {
		name, content := fmt.Sprintf("d%d/e%d/f%d", i%3, i%2, i), strings.Repeat(fmt.Sprint(i), rng.IntN(5000))
		if i%20 == 0 {
			content = noise(9 << 20) // This is too large to be copied in.
		}
		s.put(name, content)
		require.NoError(s.t, os.MkdirAll(path.Dir(s.path("model/"+name)), 0o755))
		require.NoError(s.t, os.WriteFile(s.path("model/"+name), []byte(content), 0o644))
	}
	s.link("m", "")
	checkpoints := map[string]map[string]string{}
	for round := range 12 {
		name := fmt.Sprint("c", round)
		checkpoints[name] = s.fingerprint("model", false)
		s.sh("coppice checkpoint m %s", name)
		for range 8 {
			step := randomStep(rng, s.fingerprint("model", false))
			require.Equal(s.t, s.sh("cd model; (%s) 2>&1 || true", step),
				s.sh("cd m; (%s) 2>&1 || true; sync .", step), step)
		}
		flush, before := s.command("coppice flush"), s.store.proxy.Requests.Load()
		require.NoError(s.t, flush.Start())
		for deadline, after := time.Now().Add(time.Second), before+
			rng.Int64N(25); s.store.proxy.Requests.Load() <= after && time.Now().Before(deadline); {
			time.Sleep(100 * time.Microsecond)
		}
		s.crash()
		_ = flush.Wait() // The flush may have finished first.
	}
	s.sh("coppice flush; coppice gc --grace 0s")
	want := s.fingerprint("model", false)
	require.Equal(s.t, want, s.fingerprint("m", false))
	require.Equal(s.t, want, s.bucketFingerprint())
	require.Empty(s.t, s.status().GetConflicts())
	for name, want := range checkpoints {
		s.sh("coppice mount m@%[1]s %[1]s", name)
		require.Equal(s.t, want, s.fingerprint(name, false), name)
	}
	s.sh("coppice check")
}

func randomStep(rng *rand.Rand, nodes map[string]string) string {
	ofType := func(prefix, otherwise string) string {
		names := slices.DeleteFunc(slices.Sorted(maps.Keys(nodes)), func(name string) bool {
			return !strings.HasPrefix(nodes[name], prefix)
		})
		return append(names, otherwise)[rng.IntN(len(names)+1)]
	}
	file, other, dir := ofType("100", "new"), ofType("100", "new"), ofType("40", "none")
	fresh := fmt.Sprintf("%s/n%d", ofType("40", "."), rng.IntN(1000))
	steps := []string{
		"echo made > " + fresh, "echo more >> " + file, "mkdir " + fresh, "ln -s target " + fresh,
		"ln " + file + " " + fresh,
		"mv -T " + file + " " + fresh, "mv -T " + file + " " + other, "mv -T " + dir + " " + fresh,
		"cp " + file + " " + fresh,
		"rm " + file, "chmod 750 " + file, "chmod 700 " + dir, "truncate -s 100 " + file,
		fmt.Sprintf("printf xyz | dd of=%s bs=1 seek=%d conv=notrunc status=none", file, rng.IntN(6000)),
	}
	if strings.Count(dir, "/") > 0 {
		steps = append(steps, "rm -r "+dir)
	}
	return steps[rng.IntN(len(steps))]
}
