package control

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"connectrpc.com/connect"
)

// serveUpgraded accepts a request to upgrade to a protocol, and hands the connection to serve.
func serveUpgraded(w http.ResponseWriter, r *http.Request, protocol string, serve func(net.Conn) error) {
	// A failed write means that the client has gone.
	refuse := func(err error) { _ = connect.NewErrorWriter().Write(w, r, withCode(err)) }
	if asked := r.Header.Get("Upgrade"); asked != protocol || r.ProtoMajor != 1 {
		refuse(connect.NewError(connect.CodeUnimplemented, fmt.Errorf(
			"%s upgrades HTTP/1.1 to %s, and this asks for %.40q; use the same release of Coppice as the server",
			r.URL.Path, protocol, asked)))
		return
	}
	// A client uses the first node that accepts the upgrade, so a node that has lost the lead must refuse.
	if err := caller(r.Context()).Confirm(); err != nil {
		refuse(err)
		return
	}
	conn, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		refuse(err)
		return
	}
	defer conn.Close()
	agreed := "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + protocol + "\r\n\r\n"
	_, err = io.WriteString(conn, agreed)
	if err != nil || conn.SetDeadline(time.Time{}) != nil || buffered.Reader.Buffered() > 0 {
		return // The client has gone, or sent data before the upgrade was accepted.
	}
	_ = serve(conn) // The client sees the connection end too, and decides whether that matters.
}
