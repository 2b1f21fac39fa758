package buckettest

import (
	"bytes"
	"compress/gzip"
	"crypto/rand"
	"errors"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/coppicefs/coppice/backends"
)

// This file is the part of the suite that is about backends.Origin.

func (s suite) describe(key string) backends.Entry {
	o, err := s.bucket.Describe(s.Context(), s.prefix+key)
	require.NoError(s, err)
	return o
}

// write requires that the result is what Describe then says.
func (s suite) write(key, content string, w backends.Write) backends.Entry {
	w.Key, w.Body = s.prefix+key, backends.Text(content)
	o, err := s.bucket.Write(s.Context(), w)
	require.NoError(s, err)
	now := s.describe(key)
	require.Equal(s, now.Version, o.Version)
	require.EqualValues(s, len(content), now.Size)
	require.True(s, content == s.read(now, 0, len(content)))
	return now
}

func (s suite) read(o backends.Entry, offset int64, n int) string {
	p := make([]byte, n)
	require.NoError(s, s.bucket.Read(s.Context(), o, offset, p))
	return string(p)
}

func (s suite) folders() {
	for _, key := range []string{"a b+%41#?", "a.txt", "a/b", "a/c/d", "a0", "é/x"} {
		s.put(key, key, backends.Condition{})
	}
	for _, limit := range []int{1, 2, 100} {
		var got []string
		for q := (backends.Query{Prefix: s.prefix, Limit: limit}); ; {
			page, err := s.bucket.Browse(s.Context(), q)
			require.NoError(s, err)
			for _, e := range page.Entries {
				if key := e.Key[len(s.prefix):]; key != "" { // A local folder is its own marker.
					got = append(got, key)
					require.Equal(s, strings.HasSuffix(key, "/"), e.Folder)
					require.True(s, e.Folder || e.Version == s.describe(key).Version, key)
				}
			}
			q.From = page.Next
			if q.From == "" {
				break
			}
		}
		slices.Sort(got)
		require.Equal(s, []string{"a b+%41#?", "a.txt", "a/", "a0", "é/"}, slices.Compact(got), "%d to a page", limit)
	}
}

func (s suite) versions() {
	first := s.write("key", "0123456789", backends.Write{When: backends.Condition{Absent: true}})
	require.Equal(s, "345", s.read(first, 3, 3))
	second := s.write("key", "other", backends.Write{When: backends.Condition{Version: first.Version}})
	for _, offset := range []int64{0, 8} {
		p := make([]byte, 2)
		if err := s.bucket.Read(s.Context(), first, offset, p); err == nil { // This bucket keeps old versions.
			require.Equal(s, "0123456789"[offset:offset+2], string(p))
		} else {
			require.ErrorIs(s, err, backends.ErrCondition)
		}
	}
	for range 2 {
		if err := s.bucket.Remove(s.Context(), second.Key, second.Version); !errors.Is(err, backends.ErrUnanswered) {
			require.NoError(s, err)
		}
		s.requireMissing("key")
	}
}

func (s suite) encoded() {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(bytes.Repeat([]byte("text "), 1000))
	require.NoError(s, w.Close())
	o := s.write("key", packed.String(), backends.Write{
		Properties: backends.Properties{Headers: backends.Headers{ContentEncoding: "gzip"}},
	})
	require.Equal(s, packed.String()[5:15], s.read(o, 5, 10))
}

func (s suite) copies() {
	content := make([]byte, 6<<20)
	_, _ = rand.Read(content)
	properties := backends.Properties{
		Headers: backends.Headers{ContentType: "text/csv"}, Metadata: map[string]string{"team": "red"},
	}
	o := s.write("a b+%41#?", string(content), backends.Write{Properties: properties})
	for i, key := range []string{"copy", "copy", "copy", "copy", "other"} {
		if i >= 2 {
			content = append(content, "one more line"...)
		}
		w := backends.Write{Properties: *o.Properties, Start: &o, When: backends.Condition{Absent: true}}
		w.Metadata["step"] = string(rune('0' + i))
		if o.Key == s.prefix+key {
			w.When = backends.Condition{Version: o.Version}
		}
		o = s.write(key, string(content), w)
		require.Equal(s, "text/csv", o.Properties.Headers.ContentType)
		require.Equal(s, map[string]string{"team": "red", "step": string(rune('0' + i))}, o.Properties.Metadata)
	}
	for _, body := range []string{string(content), string(content) + "more"} {
		_, err := s.bucket.Write(s.Context(), backends.Write{
			Key: s.prefix + "copy", Body: backends.Text(body), Start: &o, When: backends.Condition{Absent: true},
		})
		require.ErrorIs(s, err, backends.ErrCondition)
	}
}
