package control_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"syscall"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/control"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// work is a server whose disk "work" is also open as a mount would have it.
type work struct {
	t      *testing.T
	engine *engine.Engine
	mount  *engine.Files
	files  coppicev1.FileServiceClient
	disks  coppicev1.DiskServiceClient
}

func serveWork(t *testing.T) work {
	e := must(engine.Open(t.TempDir(), engine.Options{}))
	server := httptest.NewServer(control.Handler(e, withoutMounts{}))
	t.Cleanup(func() {
		server.Close()
		require.NoError(t, e.Close())
	})
	must(e.Create(t.Context(), "work", engine.CreateOptions{}))
	mount := must(e.OpenFiles(t.Context(), engine.Ref{Disk: "work"}, engine.OpenOptions{}))
	return work{
		t, e, mount, coppicev1.NewFileServiceClient(server.Client(), server.URL),
		coppicev1.NewDiskServiceClient(server.Client(), server.URL),
	}
}

// write sends a file, and says that it is complete only if end is set.
func (w work) write(name, content string, end bool) error {
	const partSize = 1 << 20
	stream := must(w.files.WriteFile(w.t.Context()))
	for more := true; more; {
		part := content[:min(len(content), partSize)]
		content = content[len(part):]
		more = content != ""
		require.NoError(w.t, stream.Send(&coppicev1.WriteFileRequest{
			Disk: "work", Path: []byte(name), Data: []byte(part), End: end && !more,
		}))
	}
	_, err := stream.CloseAndReceive()
	return err
}

func (w work) read(ref, name string) string {
	stream := must(w.files.ReadFile(w.t.Context(), &coppicev1.ReadFileRequest{Ref: ref, Path: []byte(name)}))
	var content []byte
	for stream.Receive() {
		content = append(content, stream.Msg().GetData()...)
	}
	require.NoError(w.t, stream.Err())
	return string(content)
}

func TestAWriteReachesEveryNameOfAHardLinkedFileOrNone(t *testing.T) {
	w := serveWork(t)
	require.NoError(t, w.write("file", "first", true))
	file := must(w.mount.Resolve("file")).Ino
	must(w.mount.Link(file, engine.Root, "link"))
	must(w.mount.SetAttr(file, engine.AttrChange{Mode: new(uint32(0o4750))}))
	require.NoError(t, w.mount.SetXattr(file, "user.kept", []byte("yes"), engine.XattrAny))
	must(w.engine.Checkpoint(t.Context(), "work", engine.CheckpointOptions{Name: "first"}))

	for _, content := range []string{strings.Repeat("long", 600_000), "short", "", "again"} {
		require.NoError(t, w.write("file", content, true))
		require.Error(t, w.write("link", "cut off", false))
		for _, name := range []string{"file", "link"} {
			require.True(t, w.read("work", name) == content, "%s should have %.10q", name, content)
			require.Equal(t, file, must(w.mount.Resolve(name)).Ino)
		}
	}
	require.EqualValues(t, 0o750, must(w.mount.Stat(file)).Mode&0o7777)
	require.Equal(t, "yes", string(must(w.mount.Xattr(file, "user.kept"))))
	require.Equal(t, "first", w.read("work@first", "link"))
	require.Empty(t, must(w.engine.Check(t.Context(), engine.CheckOptions{})).Damage)
}

func TestAWriteKeepsAFilesExtendedAttributesButNotItsCapabilities(t *testing.T) {
	w := serveWork(t)
	require.NoError(t, w.write("file", "first", true))
	kept := map[string]string{"user.short": "yes", "user.long": strings.Repeat("long", 10_000)}
	file := must(w.mount.Resolve("file")).Ino
	for name, value := range kept {
		require.NoError(t, w.mount.SetXattr(file, name, []byte(value), engine.XattrAny))
	}
	require.NoError(t, w.mount.SetXattr(file, "security.capability", []byte("all"), engine.XattrAny))

	require.NoError(t, w.write("file", "second", true))
	file, got := must(w.mount.Resolve("file")).Ino, map[string]string{}
	for _, name := range must(w.mount.Xattrs(file)) {
		got[name] = string(must(w.mount.Xattr(file, name)))
	}
	require.Equal(t, kept, got)
	require.Empty(t, must(w.engine.Check(t.Context(), engine.CheckOptions{})).Damage)
}

func TestASearchKeepsWithinItsLimits(t *testing.T) {
	w := serveWork(t)
	require.NoError(t, w.write("many", strings.Repeat("needle\n", 1001), true))
	require.NoError(t, w.write("wide", strings.Repeat("-", 5000)+"needle"+strings.Repeat("-", 5000), true))
	require.NoError(t, w.write("x-binary", "needle\n\x00", true))
	require.NoError(t, w.write("x-large", "needle\n"+strings.Repeat("-", 8<<20), true))

	request := &coppicev1.SearchFilesRequest{Ref: "work", Pattern: "needle", Limit: 5000}
	page := must(w.files.SearchFiles(t.Context(), request))
	require.Len(t, page.GetMatches(), 1000)
	request.Cursor = page.GetNextCursor()
	page = must(w.files.SearchFiles(t.Context(), request))
	var rest []string
	for _, m := range page.GetMatches() {
		rest = append(rest, fmt.Sprintf("%s:%d has %d bytes", m.GetPath(), m.GetLine(), len(m.GetText())))
	}
	require.Equal(t, []string{"many:1001 has 6 bytes", "wide:1 has 300 bytes"}, rest)
	require.Empty(t, page.GetNextCursor())

	long := strings.Repeat("x", 1001)
	for _, r := range []*coppicev1.SearchFilesRequest{{Ref: "work", Pattern: long}, {Ref: "work", Glob: long}} {
		_, err := w.files.SearchFiles(t.Context(), r)
		require.Equal(t, connect.CodeInvalidArgument, connect.CodeOf(err))
		require.ErrorContains(t, err, "at most 1000 bytes")
	}
}

func TestAWatcherThatStopsReadingIsEndedAndAnIdleOneIsNot(t *testing.T) {
	t.Parallel()
	w, ended := serveWork(t), make(chan struct{}, 2)
	handler := control.Handler(w.engine, withoutMounts{})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(response http.ResponseWriter, r *http.Request) {
		defer func() { ended <- struct{}{} }()
		handler.ServeHTTP(response, r)
	}))
	server.Config.ConnContext = func(ctx context.Context, c net.Conn) context.Context {
		must(0, c.(*net.TCPConn).SetWriteBuffer(4<<10))
		return ctx
	}
	server.Start()
	t.Cleanup(server.Close)
	disks := coppicev1.NewDiskServiceClient(server.Client(), server.URL)

	must(w.engine.Checkpoint(t.Context(), "work", engine.CheckpointOptions{Name: "empty"}))
	for range 8000 { // Their names are more than a socket holds, even if they are compressed.
		var name string
		for range 9 {
			name += rand.Text()
		}
		must(w.mount.Make(engine.Root, name, engine.Spec{Mode: syscall.S_IFREG | 0o644}))
	}
	idle := must(disks.Watch(t.Context(), &coppicev1.WatchRequest{Disk: "work"}))
	require.True(t, idle.Receive(), idle.Err())
	stalled := must(disks.Watch(t.Context(), &coppicev1.WatchRequest{Disk: "work", Since: "work@empty"}))
	defer func() { _ = stalled.Close() }()

	select {
	case <-ended:
	case <-time.After(2 * time.Minute):
		t.Fatal("the server is still waiting for the watcher to read")
	}
	require.NoError(t, w.write("later", "x", true))
	require.True(t, idle.Receive(), idle.Err())
	require.Equal(t, "later", string(idle.Msg().GetEvents()[0].GetPath()))
}
