package socket

import (
	"net/http"
	"strings"
)

// BearerToken returns a request's, and whether it tried to give one.
func BearerToken(r *http.Request) (token string, given bool) {
	header := r.Header.Get("Authorization")
	_, token, _ = strings.Cut(header, " ")
	return strings.TrimSpace(token), header != ""
}
