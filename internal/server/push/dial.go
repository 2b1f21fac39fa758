package push

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"strings"

	"connectrpc.com/connect"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/secretfile"
	"github.com/coppicefs/coppice/internal/socket"
)

const (
	// maxURL is the most bytes in a receiver's URLs, which the catalog stores.
	maxURL = 1024
	// shortestSecret is far shorter than any real token. Hiding less would only garble a message's own words.
	shortestSecret = 8
)

var errPrivate = errs.New(engine.ErrDenied,
	"the receiver's address is loopback, private or link-local, and only an administrator may push to such an address")

// CanonicalURL returns a receiver's URLs in the one form by which that receiver is known.
func CanonicalURL(text string) (string, error) {
	switch {
	case strings.TrimSpace(text) == "":
		return "", errs.New(engine.ErrInvalid, "a push needs its receiver's URL, such as https://host:7070")
	case len(text) > maxURL:
		return "", errs.New(engine.ErrInvalid, "a receiver's URLs are at most %d bytes", maxURL)
	case engine.Redact(text) != text || strings.Contains(text, "#"):
		return "", errs.New(engine.ErrInvalid, "a receiver's URL is like https://host:7070, and must hold no token")
	}
	c, err := client.New(client.Options{Server: text, Insecure: true})
	if err != nil {
		return "", errs.New(engine.ErrInvalid, "%w", err)
	}
	return c.Server(), nil
}

// Dial returns a connection on which a receiver takes a push. It is meant for engine.Options.DialReceiver. Its error is
// an ErrUnavailable if trying again may help, and never holds the token.
func Dial(ctx context.Context, to engine.Receiver) (io.ReadWriteCloser, error) {
	opts, err := clientOptions(to)
	if err != nil {
		return nil, err
	}
	c, err := client.New(opts)
	if err != nil {
		return nil, errs.New(engine.ErrInvalid, "%w", err)
	}
	conn, err := c.DialPush(ctx)
	switch {
	case err == nil:
		return WithIdleTimeout(conn), nil
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	message, kind := explain(err, to.URL)
	if len(opts.Token) >= shortestSecret { // The message may quote the other end, which has seen the token.
		message = strings.ReplaceAll(message, opts.Token, "...")
	}
	return nil, errs.New(kind, "%.400s", engine.Redact(message))
}

func clientOptions(to engine.Receiver) (opts client.Options, err error) {
	opts = client.Options{Server: to.URL, Token: to.Token, Tenant: to.Tenant, CA: to.CA, Insecure: to.Insecure}
	if !to.AllowPrivate {
		opts.CheckAddress = requirePublic
	}
	if to.TokenFile != "" {
		token, err := readFile("token", to.TokenFile)
		if err != nil {
			return opts, err
		}
		opts.Token = string(token)
	}
	if opts.Token = strings.TrimSpace(opts.Token); opts.Token == "" {
		return opts, errs.New(engine.ErrInvalid, "a push needs a token of the receiver's")
	}
	if to.CAFile != "" {
		opts.CA, err = readFile("CA", to.CAFile)
	}
	return opts, err
}

// readFile leaves the path out of its error, since a tenant sees the faults of an administrator's standing copies.
func readFile(what, path string) ([]byte, error) {
	content, err := secretfile.Read(path)
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	if err != nil {
		return nil, errs.New(engine.ErrInvalid, "the server cannot read the receiver's %s file: %w", what, err)
	}
	return content, nil
}

func requirePublic(address netip.Addr) error {
	if !socket.IsPublic(address) {
		return errPrivate
	}
	return nil
}

// explain says why a receiver could not be dialled. It names no address of the server's own network.
func explain(err error, url string) (message string, kind error) {
	if errors.Is(err, errPrivate) {
		return errPrivate.Error(), engine.ErrDenied
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "cannot trust the receiver (" + untrusted.Err.Error() + "); check its name, or pass its CA with --to-ca",
			engine.ErrInvalid
	}
	if lookUp, ok := errors.AsType[*net.DNSError](err); ok {
		return "cannot find the address of the receiver " + lookUp.Name, engine.ErrUnavailable
	}
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		return "cannot reach the receiver at " + url + ": " + failure.Err.Error(), engine.ErrUnavailable
	}
	answer, ok := errors.AsType[*connect.Error](err)
	switch {
	case !ok:
		return "cannot reach the receiver: " + err.Error(), engine.ErrUnavailable
	case !connect.IsWireError(answer):
		return "no usable answer from " + url + " (" + answer.Message() +
			"); check that it is a Coppice server's --listen port, and whether it uses TLS", engine.ErrUnavailable
	}
	switch answer.Code() {
	case connect.CodeUnimplemented:
		return answer.Message(), engine.ErrInvalid
	case connect.CodeUnauthenticated, connect.CodePermissionDenied:
		kind = engine.ErrDenied // An ErrBadToken would be taken for the caller's own.
	case connect.CodeUnavailable:
		kind = engine.ErrUnavailable
	default:
		kind = engine.ErrInvalid
	}
	return "the receiver refused: " + answer.Message(), kind
}
