package socket

import (
	"net/http"
	"strings"
)

// BearerToken returns a request's bearer token, and whether the request has any Authorization header.
func BearerToken(r *http.Request) (token string, given bool) {
	header := r.Header.Get("Authorization")
	_, token, _ = strings.Cut(header, " ")
	return strings.TrimSpace(token), header != ""
}
