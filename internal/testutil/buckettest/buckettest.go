// Package buckettest is the conformance suite that every backend must pass.
package buckettest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/backends/bucketurl"
)

type suite struct {
	*testing.T
	bucket backends.Origin
	prefix string
}

// Run runs the suite on the bucket at a URL. It writes under a new prefix, and then deletes that.
func Run(t *testing.T, url string) {
	bucket, err := bucketurl.OpenOrigin(t.Context(), url, nil, backends.Policy{})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, bucket.Close()) })
	for name, test := range map[string]func(suite){
		"the probe passes":                 func(s suite) { require.NoError(s, backends.Probe(s.Context(), bucket)) },
		"ranges stop at the end":           suite.ranges,
		"missing objects":                  suite.missing,
		"conditions hold":                  suite.conditions,
		"one of many racing writers wins":  suite.race,
		"listings are ordered and paged":   suite.listing,
		"a large object goes in parts":     suite.large,
		"a body that fails stores nothing": suite.brokenBody,
		"folders are browsed":              suite.folders,
		"a read is of one version":         suite.versions,
		"encoded bytes stay as they are":   suite.encoded,
		"copies and appends keep the rest": suite.copies,
	} {
		t.Run(name, func(t *testing.T) {
			s := suite{t, bucket, "conformance-" + rand.Text() + "/"}
			t.Cleanup(s.clear)
			test(s)
		})
	}
}

func (s suite) clear() {
	ctx := context.WithoutCancel(s.Context())
	var keys []string
	require.NoError(s, backends.Each(ctx, s.bucket, s.prefix, func(o backends.Object) error {
		keys = append(keys, o.Key)
		return nil
	}))
	for _, key := range keys {
		require.NoError(s, s.bucket.Delete(ctx, key))
	}
}

func (s suite) try(key, content string, when backends.Condition) error {
	_, err := s.bucket.Put(s.Context(), s.prefix+key, backends.Text(content), when)
	return err
}

func (s suite) put(key, content string, when backends.Condition) backends.Version {
	version, err := s.bucket.Put(s.Context(), s.prefix+key, backends.Text(content), when)
	require.NoError(s, err)
	return version
}

// get reads the object named "key".
func (s suite) get(offset int64, n int) (string, backends.Object) {
	p := make([]byte, n)
	o, err := s.bucket.Get(s.Context(), s.prefix+"key", offset, p)
	require.NoError(s, err)
	return string(p[:o.Filled(offset, n)]), o
}

func (s suite) requireMissing(key string) {
	for _, n := range []int{0, 1} {
		_, err := s.bucket.Get(s.Context(), s.prefix+key, 0, make([]byte, n))
		require.ErrorIs(s, err, backends.ErrNotFound)
	}
}

func (s suite) ranges() {
	for _, content := range []string{"0123456789", ""} {
		version := s.put("key", content, backends.Condition{})
		for _, span := range [][2]int{{0, 10}, {3, 4}, {9, 1}, {8, 100}, {10, 1}, {50, 5}, {0, 0}} {
			got, o := s.get(int64(span[0]), span[1])
			require.Equal(s, content[min(len(content), span[0]):min(len(content), span[0]+span[1])], got, "%v", span)
			require.EqualValues(s, len(content), o.Size)
			require.Equal(s, version, o.Version)
		}
	}
}

func (s suite) missing() {
	s.put("folder/key", "content", backends.Condition{})
	s.requireMissing("folder")
	for range 2 {
		require.NoError(s, s.bucket.Delete(s.Context(), s.prefix+"folder/key"))
		s.requireMissing("folder/key")
	}
}

func (s suite) conditions() {
	first := s.put("key", "first", backends.Condition{Absent: true})
	require.ErrorIs(s, s.try("key", "wrong", backends.Condition{Absent: true}), backends.ErrCondition)
	second := s.put("key", "second", backends.Condition{Version: first})
	require.ErrorIs(s, s.try("key", "wrong", backends.Condition{Version: first}), backends.ErrCondition)
	require.ErrorIs(s, s.try("absent", "wrong", backends.Condition{Version: second}), backends.ErrCondition)
	got, _ := s.get(0, 100)
	require.Equal(s, "second", got)
	s.requireMissing("absent")
}

func (s suite) race() {
	when := backends.Condition{Absent: true}
	for round := range 2 {
		var writers sync.WaitGroup
		var winners atomic.Int32
		var winner atomic.Value
		for i := range 4 {
			writers.Go(func() {
				content := fmt.Sprint(round, i)
				if err := s.try("key", content, when); err == nil {
					winners.Add(1)
					winner.Store(content)
				} else if !errors.Is(err, backends.ErrCondition) {
					s.Error(err)
				}
			})
		}
		writers.Wait()
		require.EqualValues(s, 1, winners.Load())
		got, o := s.get(0, 100)
		require.Equal(s, winner.Load(), got)
		when = backends.Condition{Version: o.Version}
	}
}

func (s suite) listing() {
	keys := []string{"in/a b+%41#?", "in/a.txt", "in/a/b", "in/a/c/d", "in/a0", "in/é", "inside"}
	for _, key := range append(slices.Clone(keys), "i", "out") {
		s.put(key, key, backends.Condition{})
	}
	for _, limit := range []int{1, 3, 100} {
		var got []string
		for page := (backends.Page{}); got == nil || page.Next != ""; {
			var err error
			page, err = s.bucket.List(s.Context(), s.prefix+"in", page.Next, limit)
			require.NoError(s, err)
			require.LessOrEqual(s, len(page.Objects), limit)
			got = append([]string{}, got...)
			for _, o := range page.Objects {
				got = append(got, o.Key[len(s.prefix):])
				require.EqualValues(s, len(o.Key)-len(s.prefix), o.Size)
				require.WithinDuration(s, time.Now(), o.Modified, time.Hour)
			}
		}
		require.Equal(s, keys, got)
	}
}

func (s suite) large() {
	content := make([]byte, 33<<20+1)
	_, _ = rand.Read(content)
	s.put("key", string(content), backends.Condition{})
	require.ErrorIs(s, s.try("key", string(content[1:]), backends.Condition{Absent: true}), backends.ErrCondition)
	got, _ := s.get(0, len(content))
	require.True(s, bytes.Equal(content, []byte(got)))
}

type brokenReader struct{}

func (brokenReader) ReadAt(p []byte, offset int64) (int, error) {
	if offset+int64(len(p)) > 1<<20 {
		return 0, fmt.Errorf("%w: the source broke", backends.ErrRefused)
	}
	return len(p), nil
}

func (s suite) brokenBody() {
	for _, size := range []int64{2 << 20, 40 << 20} {
		_, err := s.bucket.Put(s.Context(), s.prefix+"key", io.NewSectionReader(brokenReader{}, 0, size),
			backends.Condition{})
		require.ErrorContains(s, err, "the source broke")
		s.requireMissing("key")
	}
}
