package gcs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path"
	"strconv"
	"strings"

	"cloud.google.com/go/storage"
	"google.golang.org/api/iterator"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/internal/rest"
)

const (
	// These are the names of an object's Settings.
	settingKey   = "key"
	settingClass = "class"

	// tailPrefix starts the name of a temporary object that is about to be appended to another. Browse hides it, and
	// the next append to that object removes one that a crash has left.
	tailPrefix = ".coppice-tail-"
	// minComposeSize is the smallest object for which appending by composition is worth its two extra requests.
	minComposeSize = 1 << 20
)

// Browse is part of backends.Origin.
func (b *Bucket) Browse(ctx context.Context, q backends.Query) (page backends.Listing, err error) {
	query := &storage.Query{Prefix: b.config.Prefix + q.Prefix, Projection: storage.ProjectionNoACL}
	if !q.Deep {
		query.Delimiter = "/"
	}
	if q.After != "" {
		query.StartOffset = b.config.Prefix + q.After + "\x01" // The offset itself is listed.
	}
	page.Seekable = true
	var found []*storage.ObjectAttrs
	next, err := iterator.NewPager(b.bucket.Objects(ctx, query), q.Limit, string(q.From)).NextPage(&found)
	for _, o := range found {
		if o.Prefix != "" {
			page.Entries = append(page.Entries, backends.Entry{
				Object: backends.Object{Key: strings.TrimPrefix(o.Prefix, b.config.Prefix)}, Folder: true,
			})
		} else if !strings.HasPrefix(path.Base(o.Name), tailPrefix) {
			page.Entries = append(page.Entries, b.entry(o))
		}
	}
	rest.Sort(page.Entries)
	page.Next = backends.Token(next)
	return page, classify(err)
}

func (b *Bucket) entry(o *storage.ObjectAttrs) backends.Entry {
	key, _, _ := strings.Cut(o.KMSKeyName, "/cryptoKeyVersions/") // A write names the key, and not the key's version.
	return backends.Entry{
		Object: backends.Object{
			Key:      strings.TrimPrefix(o.Name, b.config.Prefix),
			Size:     o.Size,
			Modified: o.Updated,
			Version:  version(o.Generation),
		},
		Properties: &backends.Properties{
			Headers: backends.Headers{
				CacheControl:       o.CacheControl,
				ContentDisposition: o.ContentDisposition,
				ContentEncoding:    o.ContentEncoding,
				ContentLanguage:    o.ContentLanguage,
				ContentType:        o.ContentType,
			},
			Metadata: o.Metadata, Settings: map[string]string{settingKey: key, settingClass: o.StorageClass},
		},
	}
}

// Describe is part of backends.Origin.
func (b *Bucket) Describe(ctx context.Context, key string) (backends.Entry, error) {
	return b.result(b.object(key).Attrs(ctx))
}

func (b *Bucket) result(attrs *storage.ObjectAttrs, err error) (backends.Entry, error) {
	if err != nil {
		return backends.Entry{}, classify(err)
	}
	return b.entry(attrs), nil
}

// generation parses a version. Text that is not a generation becomes one that no object has.
func generation(v backends.Version) int64 {
	n, _ := strconv.ParseInt(string(v), 10, 64)
	return max(n, 1)
}

func (b *Bucket) guarded(key string, when backends.Condition) *storage.ObjectHandle {
	switch {
	case when.Absent:
		return b.object(key).If(storage.Conditions{DoesNotExist: true})
	case when.Version != "":
		return b.object(key).If(storage.Conditions{GenerationMatch: generation(when.Version)})
	}
	return b.object(key)
}

// Read is part of backends.Origin.
func (b *Bucket) Read(ctx context.Context, o backends.Entry, offset int64, p []byte) error {
	r, err := b.object(o.Key).Generation(generation(o.Version)).NewRangeReader(ctx, offset, int64(len(p)))
	if err == nil && r.Attrs.Decompressed {
		_ = r.Close() // Nothing has been read from it.
		stored := b.xml.Object(b.config.Prefix + o.Key).ReadCompressed(true)
		r, err = stored.Generation(generation(o.Version)).NewRangeReader(ctx, offset, int64(len(p)))
	}
	if err != nil {
		return rest.Superseded(0, classify(err))
	}
	if version(r.Attrs.Generation) != o.Version {
		return errors.Join(backends.ErrCondition, r.Close())
	}
	if r.Attrs.StartOffset != offset || r.Attrs.Decompressed {
		return errors.Join(
			fmt.Errorf("%w: the store did not send the stored bytes from %d", backends.ErrRefused, offset), r.Close())
	}
	return rest.Fill(p, r)
}

// Write is part of backends.Origin.
func (b *Bucket) Write(ctx context.Context, w backends.Write) (backends.Entry, error) {
	send := b.compose
	if w.IsCopy() {
		send = b.copy
	} else if w.Start == nil || w.Start.Size < minComposeSize {
		return b.result(b.upload(ctx, w))
	}
	o, err := b.result(send(ctx, w))
	return o, rest.Superseded(0, err)
}

func (b *Bucket) attrs(w backends.Write) storage.ObjectAttrs {
	h := w.Headers
	return storage.ObjectAttrs{
		Name:               b.config.Prefix + w.Key,
		CacheControl:       h.CacheControl,
		ContentDisposition: h.ContentDisposition,
		ContentEncoding:    h.ContentEncoding,
		ContentLanguage:    h.ContentLanguage,
		ContentType:        cmp.Or(h.ContentType, "application/octet-stream"),
		Metadata:           w.Metadata,
		KMSKeyName:         cmp.Or(w.Settings[settingKey], b.config.KMSKey),
		StorageClass:       w.Settings[settingClass],
	}
}

// upload sends an object of any size in one request, which needs no buffer.
func (b *Bucket) upload(ctx context.Context, w backends.Write) (*storage.ObjectAttrs, error) {
	// Sending the checksum first makes GCS refuse a damaged upload. The SDK compares its own only after the upload.
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	if _, err := io.Copy(sum, io.NewSectionReader(w.Body, 0, w.Body.Size())); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	out := b.guarded(w.Key, w.When).NewWriter(ctx)
	out.ObjectAttrs = b.attrs(w)
	out.ChunkSize, out.CRC32C, out.SendCRC32C = 0, sum.Sum32(), true
	_, err := io.Copy(out, io.NewSectionReader(w.Body, 0, w.Body.Size()))
	if err == nil {
		err = out.Close()
	}
	return out.Attrs(), err
}

func (b *Bucket) startObject(w backends.Write) *storage.ObjectHandle {
	return b.object(w.Start.Key).Generation(generation(w.Start.Version))
}

// precheck tests a condition just before a copy or a composition, since an emulator may ignore conditions on those.
func (b *Bucket) precheck(ctx context.Context, key string, when backends.Condition) error {
	if when == (backends.Condition{}) || b.config.Endpoint == "" {
		return nil
	}
	o, err := b.head(ctx, key)
	if err != nil && !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	if o.Version != when.Version {
		return backends.ErrCondition
	}
	return nil
}

func (b *Bucket) copy(ctx context.Context, w backends.Write) (*storage.ObjectAttrs, error) {
	if err := b.precheck(ctx, w.Key, w.When); err != nil {
		return nil, err
	}
	copier := b.guarded(w.Key, w.When).CopierFrom(b.startObject(w))
	copier.ObjectAttrs = b.attrs(w)
	copier.DestinationKMSKeyName, copier.KMSKeyName = copier.KMSKeyName, ""
	return copier.Run(ctx)
}

func (b *Bucket) compose(ctx context.Context, w backends.Write) (*storage.ObjectAttrs, error) {
	folder, name := path.Split(w.Key)
	key := fmt.Sprintf("%s%s%.8x", folder, tailPrefix, sha256.Sum256([]byte(name)))
	tail, err := b.upload(ctx, backends.Write{
		Key: key, Body: w.Tail(), Properties: backends.Properties{
			// A colder class would bill the tail for a month or more.
			Settings: map[string]string{settingKey: w.Settings[settingKey], settingClass: "STANDARD"},
		},
	})
	if err != nil {
		return nil, err
	}
	defer func() { _ = b.Delete(ctx, key) }()
	if err := b.precheck(ctx, w.Start.Key, backends.Condition{Version: w.Start.Version}); err != nil {
		return nil, err
	}
	if err := b.precheck(ctx, w.Key, w.When); err != nil {
		return nil, err
	}
	composer := b.guarded(w.Key, w.When).ComposerFrom(b.startObject(w), b.object(key).Generation(tail.Generation))
	composer.ObjectAttrs = b.attrs(w)
	return composer.Run(ctx)
}

// Remove is part of backends.Origin.
func (b *Bucket) Remove(ctx context.Context, key string, version backends.Version) error {
	err := classify(b.guarded(key, backends.Condition{Version: version}).Delete(ctx))
	if !errors.Is(err, backends.ErrNotFound) {
		return err
	}
	return nil
}
