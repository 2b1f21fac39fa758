package control

import (
	"fmt"
	"io"
	"net/http"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/server/session"
)

// serveMount hands the connection over to a remote mount's protocol.
func serveMount(w http.ResponseWriter, r *http.Request) {
	// A failed write means that the client has gone.
	refuse := func(err error) { _ = connect.NewErrorWriter().Write(w, r, withCode(err)) }
	if asked := r.Header.Get("Upgrade"); asked != coppicev1.MountProtocol || r.ProtoMajor != 1 {
		refuse(connect.NewError(connect.CodeUnimplemented, fmt.Errorf(
			"a mount upgrades HTTP/1.1 to %s, and this asks for %.40q; use the same release of Coppice as the server",
			coppicev1.MountProtocol, asked)))
		return
	}
	// A client uses the first node that accepts the upgrade, so a node that has lost the lead must refuse.
	access := caller(r.Context())
	if err := access.Confirm(); err != nil {
		refuse(err)
		return
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		refuse(err)
		return
	}
	defer conn.Close()
	const agreed = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " +
		coppicev1.MountProtocol + "\r\n\r\n"
	_, err = io.WriteString(conn, agreed)
	if err != nil || conn.SetDeadline(time.Time{}) != nil || buffered.Reader.Buffered() > 0 {
		return // The client has gone, or sent data before the upgrade was accepted.
	}
	// The client sees the session end too, and decides whether that matters.
	_ = session.Serve(r.Context(), access, conn)
}
