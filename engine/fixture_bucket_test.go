package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coppicefs/coppice/backends"
)

var errUnplugged = errors.New("the network is down")

// memoryBucket is an object store that several hosts can share.
type memoryBucket struct {
	mu      sync.Mutex
	objects map[string]memoryObject
	puts    int
	quota   quota
}

type memoryObject struct {
	backends.Object
	content []byte
}

func newMemoryBucket() *memoryBucket { return &memoryBucket{objects: map[string]memoryObject{}} }

func (b *memoryBucket) get(key string) (memoryObject, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o, ok := b.objects[key]
	return o, ok
}

func (b *memoryBucket) put(key string, content []byte, when backends.Condition) (backends.Version, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.quota.bytes > 0 && b.usage()+int64(len(content)) > b.quota.bytes {
		return "", backends.ErrFull
	}
	if old, ok := b.objects[key]; when.Absent && ok || when.Version != "" && when.Version != old.Version {
		return "", backends.ErrCondition
	}
	b.puts++
	o := backends.Object{
		Key: key, Size: int64(len(content)), Modified: time.Now(), Version: backends.Version(fmt.Sprint(b.puts)),
	}
	b.objects[key] = memoryObject{o, content}
	return o.Version, nil
}

func (b *memoryBucket) remove(key string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.quota.lag > 0 {
		b.quota.deleted = append(b.quota.deleted, backends.Object{Size: b.objects[key].Size, Modified: time.Now()})
	}
	delete(b.objects, key)
}

func (b *memoryBucket) list(prefix string) (objects []memoryObject) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(b.objects)) {
		if strings.HasPrefix(key, prefix) {
			objects = append(objects, b.objects[key])
		}
	}
	return objects
}

func (b *memoryBucket) size(prefix string) (total int64) {
	for _, o := range b.list(prefix) {
		total += o.Size
	}
	return total
}

// link is one host's way to a memoryBucket.
type link struct {
	*memoryBucket
	between      atomic.Pointer[interceptor]
	gets, writes atomic.Int64
}

// An interceptor stands between a request and the bucket, and carries it out by calling do.
type interceptor func(verb, key string, do func() error) error

func (l *link) intercept(i interceptor) { l.between.Store(&i) }
func (l *link) mend()                   { l.between.Store(nil) }
func (l *link) fail(err error)          { l.intercept(func(string, string, func() error) error { return err }) }

func (l *link) request(ctx context.Context, verb, key string, do func() error) error {
	if between := l.between.Load(); ctx.Err() != nil {
		return ctx.Err()
	} else if between != nil {
		return (*between)(verb, key, do)
	}
	return do()
}

func (l *link) Get(ctx context.Context, key string, offset int64, p []byte) (backends.Object, error) {
	l.gets.Add(1)
	found := make(chan memoryObject, 1) // a late request must not touch p
	if err := l.request(ctx, "get", key, func() error {
		o, ok := l.get(key)
		if found <- o; !ok {
			return backends.ErrNotFound
		}
		return nil
	}); err != nil {
		return backends.Object{}, err
	}
	o := <-found
	copy(p, o.content[min(offset, o.Size):])
	return o.Object, nil
}

func (l *link) Put(
	ctx context.Context, key string, body *io.SectionReader, when backends.Condition,
) (backends.Version, error) {
	l.writes.Add(1)
	content, stored := make([]byte, body.Size()), make(chan backends.Version, 1)
	must(io.ReadFull(io.NewSectionReader(body, 0, body.Size()), content))
	if err := l.request(ctx, "put", key, func() error {
		version, err := l.put(key, content, when)
		stored <- version
		return err
	}); err != nil {
		return "", err
	}
	return <-stored, nil
}

func (l *link) List(ctx context.Context, prefix string, _ backends.Token, _ int) (page backends.Page, err error) {
	listed := make(chan []memoryObject, 1)
	if err := l.request(ctx, "list", prefix, func() error { listed <- l.list(prefix); return nil }); err != nil {
		return page, err
	}
	for _, o := range <-listed {
		page.Objects = append(page.Objects, o.Object)
	}
	return page, nil
}

func (l *link) Delete(ctx context.Context, key string) error {
	l.writes.Add(1)
	return l.request(ctx, "delete", key, func() error { l.remove(key); return nil })
}

func (l *link) Close() error { return nil }
