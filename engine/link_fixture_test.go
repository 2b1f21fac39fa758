package engine

import (
	"context"
	"crypto/md5"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/links"
)

// memoryOrigin is a linked bucket. By default it is like S3: versions go by content, and listings are bare.
type memoryOrigin struct {
	likeGCS   bool
	noCopies  bool // like a folder
	versioned bool
	pageSize  int
	between   atomic.Pointer[interceptor]
	// remnants are folders that it lists even when they hold nothing.
	remnants []string

	mu       sync.Mutex
	objects  map[string]plainObject
	serial   int
	uploads  map[string]bool // those that have begun and not ended; nil for a store that has none
	requests map[string]int
	// sent and fetched are the bytes that have crossed the network.
	sent, fetched int
}

type plainObject struct {
	backends.Entry
	content string
}

func newMemoryOrigin(contents map[string]string) *memoryOrigin {
	o := &memoryOrigin{objects: map[string]plainObject{}, requests: map[string]int{}, pageSize: 1000}
	for key, content := range contents {
		o.set(key, content, backends.Properties{})
	}
	return o
}

func (o *memoryOrigin) intercept(i interceptor) { o.between.Store(&i) }
func (o *memoryOrigin) mend()                   { o.between.Store(nil) }
func (o *memoryOrigin) fail(err error) {
	o.intercept(func(string, string, func() error) error { return err })
}

// loseDeletes leaves deletes unanswered. The store carries the last one out when land is called.
func (o *memoryOrigin) loseDeletes() (land func() error) {
	var last atomic.Pointer[func() error]
	o.intercept(func(verb, _ string, do func() error) error {
		if verb != "delete" {
			return do()
		}
		last.Store(&do)
		return errUnplugged
	})
	return func() error { return (*last.Load())() }
}

// set is an outsider's write.
func (o *memoryOrigin) set(key, content string, p backends.Properties) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.store(key, content, p)
}

func (o *memoryOrigin) unset(key string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.objects, key)
}

func (o *memoryOrigin) store(key, content string, p backends.Properties) backends.Entry {
	o.serial++
	version := fmt.Sprintf("%x", md5.Sum([]byte(content)))
	if o.likeGCS {
		version = fmt.Sprint(o.serial)
	}
	p.Metadata = maps.Clone(p.Metadata)
	e := backends.Entry{
		Object: backends.Object{
			Key:      key,
			Size:     int64(len(content)),
			Modified: time.Now(),
			Version:  backends.Version(version),
		},
		Properties: &p,
	}
	o.objects[key] = plainObject{e, content}
	return e
}

func (o *memoryOrigin) all() map[string]plainObject {
	o.mu.Lock()
	defer o.mu.Unlock()
	return maps.Clone(o.objects)
}

func (o *memoryOrigin) contents() map[string]string {
	contents := map[string]string{}
	for key, object := range o.all() {
		contents[key] = object.content
	}
	return contents
}

// cost returns the requests by verb, and the bytes each way, since it was last called.
func (o *memoryOrigin) cost() (requests map[string]int, sent, fetched int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	requests, sent, fetched = o.requests, o.sent, o.fetched
	o.requests, o.sent, o.fetched = map[string]int{}, 0, 0
	return requests, sent, fetched
}

func (o *memoryOrigin) request(ctx context.Context, verb, key string, do func() error) error {
	locked := func() error {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.requests[verb]++
		return do()
	}
	if between := o.between.Load(); ctx.Err() != nil {
		return ctx.Err()
	} else if between != nil {
		if err := (*between)(verb, key, locked); !errors.Is(err, errHang) {
			return err
		}
		<-ctx.Done()
		return ctx.Err()
	}
	return locked()
}

// errHang from an interceptor leaves a request unanswered.
var errHang = errors.New("no answer")

func (o *memoryOrigin) Browse(ctx context.Context, q backends.Query) (page backends.Listing, err error) {
	err = o.request(ctx, "list", q.Prefix, func() error {
		page.Seekable = true
		keys := append(slices.Collect(maps.Keys(o.objects)), o.remnants...)
		slices.Sort(keys)
		for _, key := range keys {
			e := o.objects[key].Entry
			rest, inside := strings.CutPrefix(key, q.Prefix)
			inside = inside && key > q.After
			if name, _, deeper := strings.Cut(rest, "/"); deeper && !q.Deep {
				e = backends.Entry{Object: backends.Object{Key: q.Prefix + name + "/"}, Folder: true}
			} else if e.Key == "" {
				continue
			} else if !o.likeGCS {
				e.Properties = nil
			}
			if n := len(
				page.Entries,
			); !inside || q.From != "" && e.Key <= string(q.From) ||
				n > 0 && page.Entries[n-1].Key == e.Key {
				continue
			} else if n == min(
				q.Limit,
				o.pageSize,
			) {
				page.Next = backends.Token(page.Entries[n-1].Key)
				break
			}
			page.Entries = append(page.Entries, e)
		}
		return nil
	})
	return page, err
}

func (o *memoryOrigin) Describe(ctx context.Context, key string) (e backends.Entry, err error) {
	err = o.request(ctx, "head", key, func() error {
		if e = o.objects[key].Entry; e.Version == "" {
			return backends.ErrNotFound
		}
		return nil
	})
	return e, err
}

func (o *memoryOrigin) Read(ctx context.Context, e backends.Entry, offset int64, p []byte) error {
	return o.request(ctx, "get", e.Key, func() error {
		if o.objects[e.Key].Version != e.Version {
			return backends.ErrCondition
		}
		o.fetched += copy(p, o.objects[e.Key].content[offset:])
		return nil
	})
}

func (o *memoryOrigin) Write(ctx context.Context, w backends.Write) (e backends.Entry, err error) {
	body := w.Body
	if o.noCopies {
		w.Start = nil
	} else if w.Start != nil {
		body = w.Tail()
	}
	sent, err := io.ReadAll(io.NewSectionReader(body, 0, body.Size()))
	if err != nil {
		return e, err
	}
	upload, err := o.begin(w)
	if err != nil {
		return e, err
	}
	err = o.request(ctx, "put", w.Key, func() error {
		delete(o.uploads, upload)
		var start plainObject
		if w.Start != nil {
			start = o.objects[w.Start.Key]
		}
		has := o.objects[w.Key].Version
		if w.When.Absent && has != "" || w.When.Version != "" && w.When.Version != has ||
			w.Start != nil && start.Version != w.Start.Version {
			return backends.ErrCondition
		}
		o.sent += len(sent)
		e = o.store(w.Key, start.content+string(sent), w.Properties)
		return nil
	})
	return e, err
}

func (o *memoryOrigin) begin(w backends.Write) (upload string, err error) {
	o.mu.Lock()
	if o.uploads != nil && w.Begun != nil {
		o.serial++
		upload = fmt.Sprint("upload ", o.serial)
		o.uploads[upload] = true
	}
	o.mu.Unlock()
	if upload == "" {
		return "", nil
	}
	return upload, w.Begun(upload)
}

func (o *memoryOrigin) Abort(ctx context.Context, key, upload string) error {
	return o.request(ctx, "abort", key, func() error { delete(o.uploads, upload); return nil })
}

func (o *memoryOrigin) Fetch(ctx context.Context, e backends.Entry, p []byte) (backends.Entry, error) {
	o.mu.Lock()
	described := o.objects[e.Key].Entry
	o.mu.Unlock()
	if described.Version != e.Version {
		return described, backends.ErrCondition
	}
	return described, o.Read(ctx, e, 0, p)
}

func (o *memoryOrigin) Retention(context.Context) (backends.Retention, error) {
	return backends.Retention{Versions: o.versioned}, nil
}

func (o *memoryOrigin) OldVersions(context.Context, string, backends.Token) (backends.VersionPage, error) {
	return backends.VersionPage{}, backends.ErrDenied
}
func (o *memoryOrigin) DeleteVersion(context.Context, backends.OldVersion) error {
	return backends.ErrDenied
}

func (o *memoryOrigin) Remove(ctx context.Context, key string, version backends.Version) error {
	return o.request(ctx, "delete", key, func() error {
		if has := o.objects[key].Version; has != "" && version != "" && has != version {
			return backends.ErrCondition
		}
		delete(o.objects, key)
		return nil
	})
}

// The rest is for the probe.

func (o *memoryOrigin) Get(_ context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	object := o.all()[key]
	copy(p, object.content[offset:])
	return object.Object, nil
}

func (o *memoryOrigin) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	e, err := o.Write(ctx, backends.Write{Key: key, Body: body, When: when})
	return e.Version, err
}

func (o *memoryOrigin) List(context.Context, string, backends.Token, int) (backends.Page, error) {
	return backends.Page{}, nil
}
func (o *memoryOrigin) Delete(ctx context.Context, key string) error { return o.Remove(ctx, key, "") }
func (o *memoryOrigin) Close() error                                 { return nil }

func (o *memoryOrigin) reachable(opts *Options) {
	opts.OpenOrigin = func(LinkedBucket) (backends.Origin, error) { return o, nil }
}

// linkedFixture has the disk "a", which is linked to a bucket.
type linkedFixture struct {
	*fixture
	origin *memoryOrigin
	s      *Files
}

func newLinked(t *testing.T, o *memoryOrigin, adjust ...func(*Options)) *linkedFixture {
	f := &linkedFixture{fixture: newFixture(t, append(adjust, o.reachable)...), origin: o}
	must(f.Create(t.Context(), "a", CreateOptions{Link: &LinkOptions{URL: "s3://bucket/prefix"}}))
	f.s = f.files("a")
	o.cost()
	return f
}

func (f *linkedFixture) writeBack()    { require.NoError(f.t, f.WriteBack(f.t.Context(), "a")) }
func (f *linkedFixture) status() *Link { return must(f.Disk(f.t.Context(), "a")).Link }

// expire is Refresh, without the wait for kernels.
func (f *linkedFixture) view() *links.View { return links.ViewOf(f.s.session.Volume()) }

func (f *linkedFixture) expire() { f.view().Expire() }

func (f *linkedFixture) losePower() {
	require.NoError(f.t, f.s.Sync())
	f.origin.fail(errUnplugged)
	f.halt(0)
	f.origin.mend()
	f.start()
	f.s = f.files("a")
}

func dirAndName(s *Files, name string) (Ino, string) {
	return must(s.Resolve(path.Dir(name))).Ino, path.Base(name)
}

func rename(s *Files, from, to string) error {
	fromDir, fromName := dirAndName(s, from)
	toDir, toName := dirAndName(s, to)
	return s.Rename(fromDir, fromName, toDir, toName, RenameReplace)
}

func appendTo(s *Files, name, text string) error {
	attr, err := s.Resolve(name)
	if err != nil { // a listing in the background may just have found that an outsider removed it
		return err
	}
	f, err := s.Open(attr.Ino, true)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Write([]byte(text), 0, WriteOptions{Append: true})
}

func save(s *Files, name, content string) {
	f := put(s, name, content)
	defer f.Close()
	must(f.SetAttr(AttrChange{Size: new(int64(len(content)))}))
}

func namesIn(s *Files, dir string) (names []string) {
	for after := Cookie(0); ; {
		entries := must(s.ReadDir(must(s.Resolve(dir)).Ino, after, 500))
		if len(entries) == 0 {
			slices.Sort(names)
			return names
		}
		for _, e := range entries {
			names, after = append(names, e.Name), e.Cookie
		}
	}
}
