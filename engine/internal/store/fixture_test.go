package store_test

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/engine/internal/store/storetest"
)

// server is a host, and the store that runs on it.
type server struct {
	*storetest.Host
	t      *testing.T
	folder string // the bucket
	table  *storetest.Table

	background bool
}

// withServer runs a test on a fake clock, with a server that has started on a new bucket. Unless the test restarts it
// in the background, the server commits, flushes and cleans only when it is told to.
func withServer(t *testing.T, test func(*testing.T, *server)) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer(t, t.TempDir())
		s.start()
		test(t, s)
	})
}

func newServer(t *testing.T, folder string) *server {
	s := &server{Host: storetest.NewHost(t, folder), t: t, folder: folder}
	t.Cleanup(s.kill)
	return s
}

// successor returns another host on the same bucket, which will take the store over when it starts.
func (s *server) successor() *server {
	other := newServer(s.t, s.folder)
	other.TakeOver = true
	return other
}

// clone returns another machine with a snapshot of the server's disk.
func (s *server) clone() *server {
	other := newServer(s.t, s.folder)
	other.UseDisk(s.SyncedFiles())
	return other
}

func (s *server) tryStart() (err error) {
	s.table, err = storetest.Open("data", s.Options)
	if err == nil && s.background {
		s.table.StartBackground()
	}
	return err
}

func (s *server) start() {
	s.t.Helper()
	require.NoError(s.t, s.tryStart())
}

func (s *server) stop() {
	s.t.Helper()
	require.NoError(s.t, s.table.Close())
	s.table = nil
}

// kill ends the server, if it is running, and loses whatever it had not synced.
func (s *server) kill() {
	if s.table == nil {
		return
	}
	s.UseDisk(s.SyncedFiles())
	s.Link.Down.Store(true)
	_ = s.table.Close() // Nothing that it does reaches the new disk or the bucket.
	s.Link.Down.Store(false)
	s.table = nil
}

func (s *server) restartInBackground() {
	s.stop()
	s.background = true
	s.start()
}

func (s *server) put(key, value string) {
	s.t.Helper()
	require.NoError(s.t, s.table.PutAndSync(key, value))
}

func (s *server) flush() {
	s.t.Helper()
	require.NoError(s.t, s.table.Flush(s.t.Context()))
}

func (s *server) requireValue(key, want string) {
	s.t.Helper()
	got, err := s.table.Get(key)
	require.NoError(s.t, err)
	require.Equal(s.t, want, got)
}

func (s *server) head() string {
	head, err := os.ReadFile(filepath.Join(s.folder, "HEAD"))
	require.NoError(s.t, err)
	return string(head)
}

// randomText does not compress to less than half of its size.
func randomText(size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(rand.Text())
	}
	return text.String()[:size]
}
