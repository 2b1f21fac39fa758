package backends

import (
	"context"
	"errors"
	"io"
)

// Origin is a Bucket of plain objects, which other programs read and write too. It is what a linked
// disk needs: folders, reads that never mix two versions, and writes that keep what an object has
// besides its bytes.
type Origin interface {
	Bucket
	// Browse returns a page of entries in order of key. A page may be short or even empty before the
	// last, and a folder may come twice.
	Browse(ctx context.Context, q Query) (Listing, error)
	// Describe returns all that is known of an object.
	Describe(ctx context.Context, key string) (Entry, error)
	// Read fills p with the stored bytes of one version, whatever their Content-Encoding. It needs the
	// entry's Key, Version and Size. If the store no longer has that version, it fails with ErrCondition.
	Read(ctx context.Context, o Entry, offset int64, p []byte) error
	// Write stores an object, whole or not at all, and returns its Object and VersionID. After a lost
	// reply, another try fails with ErrCondition.
	Write(ctx context.Context, w Write) (Entry, error)
	// Remove deletes an object if it has the version. It is not an error if the object is already gone. Some stores
	// ignore the version, so the caller should have just checked it. An Origin that retries may return ErrUnanswered.
	Remove(ctx context.Context, key string, version Version) error
}

// Query chooses a page of an Origin's entries.
type Query struct {
	Prefix string
	// Deep lists every object. Otherwise the keys that have a slash after the prefix are grouped into Folder entries.
	Deep bool
	// After, if set, starts the listing after that key. It needs a store whose listings say that it is Seekable.
	After string
	From  Token
	Limit int
}

// Listing is part of the answer to a Query.
type Listing struct {
	Entries []Entry
	Next    Token
	// Seekable says that the store honours Query.After.
	Seekable bool
}

// Entry is an object, with its Version, or a folder. An object whose key ends in a slash marks a folder.
type Entry struct {
	Object
	// Folder is set if the entry stands for all keys that start with its Key, which ends in a slash.
	Folder bool
	// VersionID identifies this version in a bucket that keeps old versions, for a store where Version cannot.
	VersionID string
	// Archived is set if the object must be restored before it can be read. Only Describe is sure to set it.
	Archived bool
	// Properties is nil in a listing if the store does not include them there.
	Properties *Properties
}

// Properties are what an object has besides its bytes.
type Properties struct {
	Headers  Headers
	Metadata map[string]string
	// Settings are such things as the object's encryption and storage class. Only Describe is sure to return them, and
	// they are opaque to all but their provider.
	Settings map[string]string
}

// Headers are the HTTP headers that a store sends with an object.
type Headers struct {
	CacheControl, ContentDisposition, ContentEncoding, ContentLanguage, ContentType string
}

// Write is an object to store.
type Write struct {
	Key  string
	Body *io.SectionReader
	When Condition
	Properties
	// Start, if set, is an existing object whose bytes are a prefix of Body, or all of it. Where it can, the store
	// copies those bytes itself, and then fails with ErrCondition if that object has changed.
	Start *Entry
	// Begun, if set, is given the id of an upload in parts, before any part is sent. A store bills for the parts until
	// the upload has ended, so a caller that may crash must keep the id for Aborter.
	Begun func(upload string) error
}

// Aborter is an Origin that calls Write.Begun.
type Aborter interface {
	// Abort drops the parts of an upload. It is not an error if the upload has ended.
	Abort(ctx context.Context, key, upload string) error
}

// Fetcher is an Origin whose listings lack Properties, and that can send those with an object's bytes.
type Fetcher interface {
	// Fetch is Read of a whole object that is not empty. It returns what Describe would, without any Settings.
	Fetch(ctx context.Context, o Entry, p []byte) (Entry, error)
}

// IsCopy reports whether Start holds the whole of Body.
func (w Write) IsCopy() bool { return w.Start != nil && w.Start.Size == w.Body.Size() }

// Tail is the part of Body that follows Start.
func (w Write) Tail() *io.SectionReader {
	return io.NewSectionReader(w.Body, w.Start.Size, w.Body.Size()-w.Start.Size)
}

// ReliableOrigin is like Reliable, for an Origin.
type ReliableOrigin struct{ *Reliable }

// NewReliableOrigin wraps a provider's bucket.
func NewReliableOrigin(o Origin, p Policy) *ReliableOrigin { return &ReliableOrigin{NewReliable(o, p)} }

// OpenReliableOrigin wraps the bucket that open returns. It opens the bucket again when access is denied, so that
// credentials which have been renewed are found.
func OpenReliableOrigin(open func() (Origin, error), p Policy) (*ReliableOrigin, error) {
	o, err := open()
	if err != nil {
		return nil, err
	}
	r := NewReliableOrigin(o, p)
	r.reopen = func() (Bucket, error) { return open() }
	return r, nil
}

func (r *ReliableOrigin) origin() Origin { return r.provider().(Origin) }

// Browse is part of Origin.
func (r *ReliableOrigin) Browse(ctx context.Context, q Query) (page Listing, err error) {
	err = r.do(ctx, call{"list", q.Prefix, 0, func(ctx context.Context) (_ int64, err error) {
		page, err = r.origin().Browse(ctx, q)
		return 0, err
	}})
	return page, err
}

// Describe is part of Origin.
func (r *ReliableOrigin) Describe(ctx context.Context, key string) (o Entry, err error) {
	err = r.do(ctx, call{"describe", key, 0, func(ctx context.Context) (_ int64, err error) {
		o, err = r.origin().Describe(ctx, key)
		return 0, explainDenial(ctx, r.origin(), key, err)
	}})
	return o, err
}

// Read is part of Origin.
func (r *ReliableOrigin) Read(ctx context.Context, o Entry, offset int64, p []byte) error {
	return r.do(ctx, call{"get", o.Key, int64(len(p)), func(ctx context.Context) (int64, error) {
		return int64(len(p)), r.explainRead(ctx, o, r.origin().Read(ctx, o, offset, p))
	}})
}

func (r *ReliableOrigin) explainRead(ctx context.Context, o Entry, err error) error {
	err = explainDenial(ctx, r.origin(), o.Key, err)
	if errors.Is(err, ErrNotFound) {
		return ErrCondition
	}
	return err
}

// Fetch is part of Fetcher. It fails with ErrUnsupported if the provider is not one.
func (r *ReliableOrigin) Fetch(ctx context.Context, o Entry, p []byte) (found Entry, err error) {
	if _, ok := r.origin().(Fetcher); !ok {
		return found, ErrUnsupported
	}
	err = r.do(ctx, call{"get", o.Key, int64(len(p)), func(ctx context.Context) (_ int64, err error) {
		found, err = r.origin().(Fetcher).Fetch(ctx, o, p)
		return int64(len(p)), r.explainRead(ctx, o, err)
	}})
	return found, err
}

// Abort is part of Aborter.
func (r *ReliableOrigin) Abort(ctx context.Context, key, upload string) error {
	if _, ok := r.origin().(Aborter); !ok {
		return nil
	}
	return r.do(ctx, call{"delete", key, 0, func(ctx context.Context) (int64, error) {
		return 0, r.origin().(Aborter).Abort(ctx, key, upload)
	}})
}

// Write is part of Origin.
func (r *ReliableOrigin) Write(ctx context.Context, w Write) (o Entry, err error) {
	err = r.do(ctx, call{"put", w.Key, w.Body.Size(), func(ctx context.Context) (_ int64, err error) {
		o, err = r.origin().Write(ctx, w)
		return w.Body.Size(), err
	}})
	return o, err
}

// ErrUnanswered from Remove means that the version is gone, but that the store may still carry out an earlier attempt
// as well. Any transient failure leaves that possible, since it may have come from a gateway in front of the store.
var ErrUnanswered = errors.New("the object is deleted, but an earlier attempt to delete it got no answer")

// Remove is part of Origin.
func (r *ReliableOrigin) Remove(ctx context.Context, key string, version Version) error {
	tries := 0
	err := r.do(ctx, call{"delete", key, 0, func(ctx context.Context) (int64, error) {
		tries++
		return 0, r.origin().Remove(ctx, key, version)
	}})
	if tries > 1 && (err == nil || errors.Is(err, ErrCondition)) {
		return ErrUnanswered
	}
	return err
}
