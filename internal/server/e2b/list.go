package e2b

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

// filter says which sandboxes to list.
type filter struct {
	states       []string
	template     string
	metadata     map[string]string
	startedAfter time.Time
}

func parseFilter(query url.Values) (f filter, err error) {
	f.template, f.metadata = query.Get("template"), map[string]string{}
	for _, states := range query["state"] {
		f.states = append(f.states, strings.Split(states, ",")...)
	}
	if query.Has("startedAfter") {
		if f.startedAfter, err = time.Parse(time.RFC3339, query.Get("startedAfter")); err != nil {
			return f, invalid("startedAfter is not a time: %w", err)
		}
	}
	// The SDKs escape each key and value, make a query of them, and put that in the URL's query.
	pairs, err := url.ParseQuery(query.Get("metadata"))
	for escaped := range pairs {
		key, keyErr := url.PathUnescape(escaped)
		value, valueErr := url.PathUnescape(pairs.Get(escaped))
		f.metadata[key], err = value, cmp.Or(err, keyErr, valueErr)
	}
	if err != nil {
		return f, invalid("metadata is not a valid query: %w", err)
	}
	return f, nil
}

func (f filter) admits(s sandboxInfo) bool {
	for key, wanted := range f.metadata {
		if value, has := s.Metadata[key]; !has || value != wanted {
			return false
		}
	}
	return (f.states == nil || slices.Contains(f.states, s.State)) &&
		(f.template == "" || f.template == s.TemplateID) && !s.StartedAt.Before(f.startedAfter)
}

func (r *request) matching(ctx context.Context, query url.Values) ([]sandboxInfo, error) {
	wanted, err := parseFilter(query)
	if err != nil {
		return nil, err
	}
	all, err := r.client.ListSandboxes(ctx, &coppicev1.ListSandboxesRequest{})
	matches := []sandboxInfo{}
	for _, s := range all.GetSandboxes() {
		if info := r.describe(s); wanted.admits(info) {
			matches = append(matches, info)
		}
	}
	return matches, err
}

// listRunning is the first generation's listing, which has no pages.
func (r *request) listRunning(ctx context.Context) (reply, error) {
	query := r.URL.Query()
	query.Set("state", stateRunning)
	matches, err := r.matching(ctx, query)
	return reply{http.StatusOK, matches}, err
}

func (r *request) list(ctx context.Context) (reply, error) {
	matches, err := r.matching(ctx, r.URL.Query())
	if err != nil {
		return reply{}, err
	}
	oldestFirst := r.URL.Query().Get("order") == "asc"
	return page(r, matches, func(s sandboxInfo) string {
		position := s.StartedAt.UnixNano()
		if !oldestFirst {
			position = math.MaxInt64 - position
		}
		return fmt.Sprintf("%019d %s", position, s.SandboxID)
	})
}

func (r *request) listSnapshots(ctx context.Context) (reply, error) {
	all, err := r.client.ListTemplates(ctx, &coppicev1.ListTemplatesRequest{})
	if err != nil {
		return reply{}, err
	}
	source, name := r.URL.Query().Get("sandboxID"), r.URL.Query().Get("name")
	matches := []snapshotInfo{}
	for _, t := range all.GetTemplates() {
		if (source == "" || source == t.GetSource()) && (name == "" || name == t.GetName()) {
			matches = append(matches, snapshotOf(t))
		}
	}
	return page(r, matches, func(s snapshotInfo) string { return s.SnapshotID })
}

// page replies with the part of a listing that the request asks for, in the order of the items' keys.
func page[T any](r *request, items []T, key func(T) string) (reply, error) {
	query := r.URL.Query()
	limit, err := strconv.ParseInt(cmp.Or(query.Get("limit"), "100"), 10, 32)
	if err != nil || limit < 1 {
		return reply{}, invalid("limit must be a positive number")
	}
	items, next, err := rpc.Page(items,
		&coppicev1.ListSandboxesRequest{Limit: int32(limit), Cursor: query.Get("nextToken")}, key)
	if err != nil {
		return reply{}, invalid("nextToken is not that of an earlier page")
	}
	if next != "" {
		r.reply.Set("X-Next-Token", next)
	}
	return reply{http.StatusOK, items}, nil
}
