package linked

import (
	"context"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/coppicefs/coppice/backends"
)

// Each page of a listing names the next, so a listing would take a round trip for each. A large one is therefore cut
// into spans of keys, which are listed at once. The cuts are guessed from the last page. A bad guess costs time, but
// the spans always join up.
const (
	spansAtOnce  = 8
	pagesPerSpan = 8
	// pagesBeforeSpans are listed one by one, so that a directory of modest size costs no extra requests.
	pagesBeforeSpans = 3
)

type pageOrError struct {
	backends.Listing
	err error
}

// pages yields the pages of the folder in order. A page's Next says only whether another follows.
func (m *dirImport) pages(inSpans bool) iter.Seq2[backends.Listing, error] {
	return func(yield func(backends.Listing, error) bool) {
		q := backends.Query{Prefix: m.folder, Limit: pageSize}
		for pause, untilSpans := pagesBeforeSpans, pagesBeforeSpans; ; untilSpans-- {
			m.watch.reset()
			page, err := m.link.bucket.browse(m.ctx, q)
			var cuts []string
			if inSpans && page.Seekable && untilSpans <= 1 {
				cuts = guessCuts(m.folder, page.Entries)
			}
			if !yield(page, err) || err != nil || page.Next == "" {
				return
			}
			q.From = page.Next
			if len(cuts) == 0 {
				continue
			}
			entries, more := m.yieldSpans(cuts, yield)
			if !more {
				return
			}
			q.From, q.After = "", cuts[len(cuts)-1]
			if entries < len(cuts)*len(page.Entries) { // The spans took more requests than they saved.
				pause *= 2
				untilSpans = pause
			}
		}
	}
}

// yieldSpans yields the pages between the first cut and the last. It returns how many entries they had, and whether
// the listing goes on.
func (m *dirImport) yieldSpans(cuts []string, yield func(backends.Listing, error) bool) (entries int, more bool) {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	spans := make([]chan pageOrError, len(cuts)-1)
	for i := range spans {
		spans[i] = make(chan pageOrError, pagesPerSpan+1)
		go m.listSpan(ctx, cuts[i], cuts[i+1], spans[i])
	}
	for _, span := range spans {
		for page := range span {
			entries += len(page.Entries)
			if !yield(page.Listing, page.err) || page.err != nil || page.Next == "" {
				return entries, false
			}
		}
		if ctx.Err() != nil { // The span may have been cut short.
			yield(backends.Listing{}, context.Cause(ctx))
			return entries, false
		}
	}
	return entries, true
}

// listSpan sends the pages of the keys that follow after, up to and including through.
func (m *dirImport) listSpan(ctx context.Context, after, through string, pages chan<- pageOrError) {
	defer close(pages)
	for q := (backends.Query{Prefix: m.folder, After: after, Limit: pageSize}); ; {
		page, err := m.link.bucket.browse(ctx, q)
		q.From = page.Next
		end := slices.IndexFunc(page.Entries, func(e backends.Entry) bool { return e.Key > through })
		if end >= 0 {
			page.Entries, page.Next = page.Entries[:end], backends.Token(through)
		}
		select {
		case pages <- pageOrError{page, err}:
		case <-ctx.Done():
			return
		}
		if err != nil || end >= 0 || page.Next == "" {
			return
		}
	}
}

// guessCuts returns a page's last key and the keys that may each be pagesPerSpan pages further on, in order. It returns
// nil if it has no guess. It reads the characters around the first difference between the page's keys as a number,
// whose digits are the characters that it sees there.
func guessCuts(folder string, page []backends.Entry) []string {
	const digitsBefore, digitsAfter = 6, 3
	if len(page) < 2 {
		return nil
	}
	first, last := page[0].Key, page[len(page)-1].Key
	differ := 0
	for differ < min(len(first), len(last)) && first[differ] == last[differ] {
		differ++
	}
	digits := digitsIn(page, differ, differ+digitsAfter)
	start, end := differ, differ+digitsAfter
	for start > max(len(folder), differ-digitsBefore) && slices.Contains(digits, last[start-1]) {
		start--
	}
	if len(digits) < 2 || start < len(folder) || !utf8.ValidString(last[:start]) {
		return nil
	}
	number := digits.parse(last, start, end)
	step := pagesPerSpan * max(1, number-digits.parse(first, start, end))
	cuts := []string{last}
	for range spansAtOnce {
		number += step
		text, fits := digits.format(number, end-start)
		if !fits || last[:start]+text <= cuts[len(cuts)-1] {
			break
		}
		cuts = append(cuts, last[:start]+text)
	}
	if len(cuts) < 3 || !strings.HasPrefix(last, folder) {
		return nil
	}
	return cuts
}

// alphabet is the digits of a number, in order. They are printable ASCII, and none is a slash.
type alphabet []byte

// digitsIn returns the characters at those positions between from and to at which keys differ.
func digitsIn(page []backends.Entry, from, to int) (digits alphabet) {
	for at := from; at < to; at++ {
		var seen alphabet
		for _, e := range page {
			if at < len(e.Key) && ' ' < e.Key[at] && e.Key[at] <= '~' && e.Key[at] != '/' &&
				!slices.Contains(seen, e.Key[at]) {
				seen = append(seen, e.Key[at])
			}
		}
		if len(seen) > 1 {
			digits = append(digits, seen...)
		}
	}
	slices.Sort(digits)
	return slices.Compact(digits)
}

// parse reads part of a key as a number. Any other character counts as the nearest digit.
func (a alphabet) parse(key string, from, to int) (number int64) {
	for at := from; at < to; at++ {
		digit := 0
		if at < len(key) {
			digit, _ = slices.BinarySearch(a, key[at])
		}
		number = number*int64(len(a)) + int64(min(digit, len(a)-1))
	}
	return number
}

// format writes a number in so many digits, and reports whether it fits.
func (a alphabet) format(number int64, width int) (string, bool) {
	text := make([]byte, width)
	for i := width - 1; i >= 0; i-- {
		text[i], number = a[number%int64(len(a))], number/int64(len(a))
	}
	return string(text), number == 0
}
