//go:build e2e

package e2e

import "testing"

func TestPurgingGivesSpaceBackInAFolderBucketOnAFullFileSystem(t *testing.T) {
	host := newSite(t)
	host.sh("mkdir small; mount -t tmpfs -o size=48M none small; mkdir small/bucket")
	t.Cleanup(func() { host.sh("umount small") })
	bucket := "file://" + host.path("small/bucket")
	s := newSite(t)
	s.flags = []string{"--bucket", bucket, "--mount", "work:" + s.path("work")}
	s.start()
	s.sh(`mkdir old; head -c 32M /dev/urandom > old/junk; coppice create old --from old; coppice flush`)
	host.fails("cat /dev/zero > small/rest", "No space left on device")
	s.sh("head -c 12M /dev/urandom > kept; cp kept work/; sync work")
	s.fails("coppice flush", "the bucket is full")

	s.Kill()
	s.start()
	s.sh("coppice rm --purge old; coppice gc; coppice flush")
	s.stop()

	heir := newSite(t)
	heir.flags = []string{"--bucket", bucket, "--take-over", "--mount", "work:" + heir.path("work")}
	heir.start()
	heir.sh("cmp %s work/kept; coppice check --deep", s.path("kept"))
}
