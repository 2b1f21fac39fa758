package rpc

import (
	"encoding/base64"
	"slices"
	"strings"

	"github.com/coppicefs/coppice/internal/errs"
)

// PageRequest is a request for a listing that can come in pages.
type PageRequest interface {
	GetLimit() int32
	GetCursor() string
}

// Page returns the items that a request asks for, and the cursor of the next page, if there is one. Pages are in order
// of the items' keys, which must differ. So an item that exists throughout comes exactly once. A request for everything
// gets the items in the order that they have.
func Page[T any](items []T, r PageRequest, key func(T) string) (_ []T, next string, err error) {
	after, err := DecodeCursor(r)
	if err != nil || r.GetLimit() == 0 && after == "" {
		return items, "", err
	}
	items = slices.DeleteFunc(items, func(item T) bool { return key(item) <= after })
	slices.SortFunc(items, func(a, b T) int { return strings.Compare(key(a), key(b)) })
	if limit := int(r.GetLimit()); limit > 0 && len(items) > limit {
		return items[:limit], EncodeCursor(key(items[limit-1])), nil
	}
	return items, "", nil
}

// cursorMark starts each cursor's content, so that other text is seldom taken for one.
const cursorMark = "at:"

// EncodeCursor makes a cursor of any bytes.
func EncodeCursor(position string) string {
	return base64.RawURLEncoding.EncodeToString([]byte(cursorMark + position))
}

// ErrBadCursor is for a cursor that no earlier page of the same listing can have had.
var ErrBadCursor = errs.New(errs.ErrInvalid, "the cursor is not the next_cursor of an earlier page of this listing")

// DecodeCursor checks a request, and returns what EncodeCursor was given, or "" for the first page.
func DecodeCursor(r PageRequest) (string, error) {
	if r.GetLimit() < 0 {
		return "", errs.New(errs.ErrInvalid, "the limit must not be negative")
	}
	decoded, err := base64.RawURLEncoding.DecodeString(r.GetCursor())
	position, marked := strings.CutPrefix(string(decoded), cursorMark)
	if r.GetCursor() != "" && (err != nil || !marked) {
		return "", ErrBadCursor
	}
	return position, nil
}
