//go:build e2e

package e2e

import (
	"context"
	"errors"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

func TestARemovedDiskAndAnExpiredOneComeBack(t *testing.T) {
	s := serving(t)
	s.sh("echo one > work/f; coppice checkpoint work c; echo two > work/f; coppice rm --force work; " +
		"coppice create work")
	s.crash()
	require.Regexp(t, `(?m)^work +2 +files +4 B +1 .* in 1 day`, s.sh("coppice ls --deleted"))
	s.fails("coppice restore work", "pass --as NAME")
	s.sh("coppice restore work --as old; coppice mount old work")
	require.Equal(t, "two\none", s.sh("cat work/f work/.coppice/checkpoints/c/f"))

	require.Regexp(t, `It expires at \d{4}-\d\d-\d\d `, s.sh("coppice create brief --ttl 0.1s"))
	s.sh("until coppice ls --deleted | grep brief; do sleep 0.05; done; coppice restore brief")
	require.Regexp(t, `^coppice: each branch expires at .* \(in 1 hour\)\nb-1\nb-2$`,
		s.sh("coppice branch old b --count 2 --ttl 1h"))
	require.Regexp(t, `^coppice: old@d expires at .*\nold@d$`, s.sh("coppice checkpoint old d --ttl 1h"))
	require.Equal(t, "Updated b-1. It never expires.", s.sh("coppice set b-1 --ttl 0"))

	s.sh("coppice rm --purge b-1; coppice rm b-2 old@d brief; coppice rm --purge brief")
	require.Equal(t, "b-2\nold@d", s.sh("coppice ls --deleted | awk 'NR > 1 { print $1 }'"))
	s.sh("coppice gc --grace 0s; coppice check")
	s.fails("coppice restore b-2", "'coppice ls --deleted' lists what can be restored")
	require.JSONEq(t, `{"disks": [], "checkpoints": []}`, s.sh("coppice ls --deleted --json"))
}

func TestATrysCommandMayChangeItsDiskAndNobodyElseMay(t *testing.T) {
	s := serving(t)
	s.sh("coppice checkpoint work sound --good; coppice branch work b; coppice mount b b; echo x > b/theirs")
	s.fails(`coppice try work -- sh \
		-c 'coppice merge b work && coppice checkpoint work --good && ls work/theirs && exit 1; exit 2'`,
		"was rolled back")
	require.Contains(t, s.sh("coppice rollback work"), "Rolled back to work@sound.")
	s.fails("coppice try work -- env -u COPPICE_TRY coppice merge b work", "send it again once the try has ended")
	s.sh("coppice try work -- coppice try b -- coppice merge b work; ls work/theirs")

	remove := &coppicev1.RemoveFileRequest{Disk: "work", Path: []byte("theirs")}
	errWork := errors.New("the work failed")
	_, err := s.Try(t.Context(), "work", "from Go", func(ctx context.Context) error {
		_, refusal := s.RemoveFile(t.Context(), remove)
		require.Equal(t, connect.CodeUnavailable, connect.CodeOf(refusal))
		must(s.RemoveFile(ctx, remove))
		return errWork
	})
	require.ErrorIs(t, err, errWork)
	s.sh("ls work/theirs")
}

func TestATryHasNoMountButItsOwn(t *testing.T) {
	s := serving(t)
	s.fails("coppice try work -- env -u COPPICE_TRY coppice mount work second", "would undo this mount's writes")
	s.sh("coppice try work -- coppice mount work second")
	s.fails("coppice try work -- true", "work can be written through both")
}

func TestATryWarnsWhenItsDirectoryIsOnAnotherDisk(t *testing.T) {
	s := serving(t)
	s.sh("coppice create work2; coppice mount work2 work2; mkdir work2/dir; ln -s work2/dir link")
	require.Contains(t, s.sh("cd link; coppice try work -- true"),
		"warning: the working directory is on work2, and not on work")
	require.Empty(t, s.sh("coppice try work -- true; cd link; coppice try work2 -- true"))
	s.sh("coppice tenant create acme; coppice --tenant acme create work")
	require.Contains(t, s.sh("cd work; coppice --tenant acme try work -- true"),
		"is on another tenant's or server's work")
}

func TestWorkGoesOnAfterATryFillsTheHost(t *testing.T) {
	host := newSite(t)
	host.sh("mkdir small; mount -t tmpfs -o size=64M none small")
	t.Cleanup(func() { host.sh("umount small") })
	s := newSite(t)
	s.data, s.flags = host.path("small/data"), []string{"--mount", "work:" + s.path("work")}
	s.start()
	s.sh("head -c 2M /dev/urandom > kept; cp kept work/; coppice checkpoint work sound --good")
	s.fails("coppice try work -- sh -c 'cat /dev/urandom > work/junk'", "No space left on device")
	s.sh("coppice rollback work; head -c 12M /dev/urandom > work/more; coppice checkpoint work; cmp kept work/kept; " +
		"coppice check")
	require.Regexp(t, `purged an automatic checkpoint to make room" target=work@failed-try-\d+ .*the host disk is full`,
		s.log())
}
