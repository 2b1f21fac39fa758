package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/internal/protocol/e2bkey"
	"github.com/coppicefs/coppice/vfs"
)

// This file has the routes that take an API key.

// request is a call of the API.
type request struct {
	*http.Request
	gateway *gateway
	token   string
	client  *client.Client
	reply   http.Header
}

// reply is the answer to a request. With no body, it has only a status.
type reply struct {
	status int
	body   any
}

var noContent = reply{status: http.StatusNoContent}

func (g *gateway) apiRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	for pattern, answer := range map[string]func(*request, context.Context) (reply, error){
		"POST /sandboxes":                 (*request).create,
		"POST /v2/sandboxes":              (*request).create,
		"GET /sandboxes":                  (*request).listRunning,
		"GET /v2/sandboxes":               (*request).list,
		"GET /sandboxes/{id}":             (*request).get,
		"DELETE /sandboxes/{id}":          (*request).kill,
		"POST /sandboxes/{id}/connect":    (*request).connect,
		"POST /v2/sandboxes/{id}/connect": (*request).connect,
		"POST /sandboxes/{id}/timeout":    (*request).setTimeout,
		"POST /sandboxes/{id}/pause":      (*request).pause,
		"POST /sandboxes/{id}/fork":       (*request).fork,
		"POST /sandboxes/{id}/snapshots":  (*request).createSnapshot,
		"GET /snapshots":                  (*request).listSnapshots,
		"DELETE /templates/{template}":    (*request).removeTemplate,
	} {
		mux.Handle(pattern, g.apiHandler(answer))
	}
	mux.HandleFunc("/", refuseRoute)
	return mux
}

func refuseRoute(w http.ResponseWriter, r *http.Request) {
	writeError(w, unsupported(fmt.Sprintf("%s %.200s of E2B's API", r.Method, r.URL.Path)))
}

func (g *gateway) apiHandler(answer func(*request, context.Context) (reply, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, raw *http.Request) {
		r := &request{Request: raw, gateway: g, token: e2bkey.Token(raw.Header.Get("X-API-Key")), reply: w.Header()}
		var err error
		if r.client, err = g.clientFor(r.token); err != nil {
			writeError(w, err)
			return
		}
		defer r.client.Close()
		if g.opts.Admit != nil {
			if err := g.opts.Admit(raw.Context(), r.token); err != nil {
				writeError(w, err)
				return
			}
		}
		if id := r.PathValue("id"); id != "" && vfs.CheckName(id) != nil {
			writeError(w, failure(connect.CodeNotFound, "there is no sandbox %.80q", id))
			return
		}
		answered, err := answer(r, raw.Context())
		switch {
		case connect.CodeOf(err) == connect.CodeResourceExhausted:
			writeStatus(w, http.StatusTooManyRequests, messageOf(err))
		case err != nil:
			writeError(w, err)
		case answered.body == nil:
			w.WriteHeader(answered.status)
		default:
			writeJSON(w, answered.status, answered.body)
		}
	}
}

// decode reads the request's body, which may be empty.
func (r *request) decode(into any) error {
	const maxBody = 1 << 20
	err := json.NewDecoder(http.MaxBytesReader(nil, r.Body, maxBody)).Decode(into)
	if err != nil && !errors.Is(err, io.EOF) {
		return invalid("the request's body is not valid: %w", err)
	}
	return nil
}

func (r *request) sandbox(ctx context.Context) (*coppicev1.Sandbox, error) {
	found, err := r.client.GetSandbox(ctx, &coppicev1.GetSandboxRequest{Name: r.PathValue("id")})
	return found.GetSandbox(), err
}
