// Package backends defines the interface to object stores, and what all of them share: retries, timeouts and metrics in
// Reliable, and the check at start-up in Probe. Origin adds what a linked disk needs. Each provider has a package below
// this one, and bucketurl opens any of them from a URL.
//
// A provider makes one attempt at each request, with its SDK's own retries off, and classifies failures as the errors
// below. A failure that matches none of them is treated as transient.
package backends

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// Bucket is the objects under one prefix of an object store. Keys are relative to that prefix. It is
// safe for concurrent use.
type Bucket interface {
	// Get reads from offset into p, as far as the object goes, and describes the whole object. If p is empty, Get only
	// describes the object.
	Get(ctx context.Context, key string, offset int64, p []byte) (Object, error)
	// Put stores body, whole or not at all, if the condition holds. It reads body by offset only, and
	// holds little of it in memory.
	Put(ctx context.Context, key string, body *io.SectionReader, when Condition) (Version, error)
	// List returns a page of the objects whose keys start with prefix, in order of key. A page may be
	// short or even empty before the last.
	List(ctx context.Context, prefix string, from Token, limit int) (Page, error)
	// Delete removes an object. It is not an error if the object is already gone.
	Delete(ctx context.Context, key string) error
	io.Closer
}

// Credentials are a provider's usual environment variables, such as AWS_ACCESS_KEY_ID, by name. If they are not nil, a
// provider uses only the sources that they name. Otherwise it looks wherever its SDK does.
type Credentials map[string]string

// Version identifies one content of one object, as an ETag does. It is opaque to all but its provider.
type Version string

// Object describes an object.
type Object struct {
	Key      string
	Size     int64
	Modified time.Time
	Version  Version
}

// MarksFolder reports whether the object is the empty marker that a cloud's console makes for a folder.
func (o Object) MarksFolder() bool {
	return o.Size == 0 && (o.Key == "" || strings.HasSuffix(o.Key, "/"))
}

// Filled returns how many bytes a Get of this object from offset puts in a buffer of n bytes.
func (o Object) Filled(offset int64, n int) int { return int(max(0, min(int64(n), o.Size-offset))) }

// Condition guards a Put. The zero Condition always holds.
type Condition struct {
	// Absent requires that the key has no object.
	Absent bool
	// Version, if set, requires that the key holds that version.
	Version Version
}

// Token continues a listing. An empty Token starts a listing, and as Page.Next it means that the listing has ended.
type Token string

// Page is part of a listing.
type Page struct {
	Objects []Object
	Next    Token
}

// These failures are permanent, so they are not retried.
var (
	ErrNotFound  = errors.New("no such object")
	ErrNoBucket  = errors.New("no such bucket")
	ErrCondition = errors.New("the object has changed")
	ErrDenied    = errors.New("access denied")
	ErrRefused   = errors.New("the request was refused")
	// ErrFull means that a write would pass a quota, or that the store has no space left.
	ErrFull = errors.New("the bucket is full")
)

// These say more about some of those failures, and match them too.
var (
	// ErrExpired means that the credentials were good once, and must be renewed.
	ErrExpired = fmt.Errorf("%w, because the credentials have expired", ErrDenied)
	// ErrNoCredentials means that the provider found none to use.
	ErrNoCredentials = fmt.Errorf("%w, for lack of credentials", ErrDenied)
	// ErrUnsupported means that the store lacks a feature.
	ErrUnsupported = fmt.Errorf("%w, because the store does not implement it", ErrRefused)
	// ErrObject lasts for one object, such as one that is archived, locked or forbidden. The bucket itself works.
	ErrObject = fmt.Errorf("%w for this object", ErrRefused)
)

// ErrThrottled is a transient failure that calls for a longer pause before the next attempt.
var ErrThrottled = errors.New("the store asks to slow down")

// Permanent reports whether trying again cannot help.
func Permanent(err error) bool {
	for _, kind := range []error{ErrNotFound, ErrNoBucket, ErrCondition, ErrDenied, ErrRefused, ErrFull} {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}

// Each visits every object whose key starts with prefix.
func Each(ctx context.Context, b Bucket, prefix string, visit func(Object) error) error {
	const pageSize = 1000
	for from := Token(""); ; {
		page, err := b.List(ctx, prefix, from, pageSize)
		for i := 0; i < len(page.Objects) && err == nil; i++ {
			err = visit(page.Objects[i])
		}
		from = page.Next
		if err != nil || from == "" {
			return err
		}
	}
}
