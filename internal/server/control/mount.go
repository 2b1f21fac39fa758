package control

import (
	"net"
	"net/http"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/session"
)

// serveMount hands the connection over to a remote mount's protocol.
func serveMount(w http.ResponseWriter, r *http.Request) {
	serveUpgraded(w, r, coppicev1.MountProtocol, func(conn net.Conn) error {
		return session.Serve(r.Context(), caller(r.Context()), conn)
	})
}
