// Package s3gw serves disks as S3 buckets. It translates requests into calls on engine.Objects, and
// holds no storage logic and no state.
//
// A request is checked against an allow-list before it is handled, so a request that is not implemented changes
// nothing. The error codes and some message types come from gofakes3. Its handlers are not used, since they cannot
// authenticate, and mistake some unknown requests for others.
package s3gw

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/xml"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/johannesboyne/gofakes3"
	"golang.org/x/sync/semaphore"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

const (
	// maxHeaders limits the total size of a request's headers and URL.
	maxHeaders = 16 << 10
	// closingTimeout is how long a request may go on once it has been refused, or its token has ended.
	closingTimeout = time.Second
	// stallTimeout is how long a client may make no progress.
	stallTimeout = 30 * time.Second
	// downloadBytes bounds the large buffers of all downloads together.
	downloadBytes = 32 << 20
)

// Options adjust a Handler.
type Options struct {
	// Domains are the server's host names. A request to BUCKET.DOMAIN is for that bucket, as is one to
	// BUCKET.localhost. Any other names its bucket in its path.
	Domains []string
	// BehindProxy lets a request's DomainsHeader replace Domains. No client must be able to set that header.
	BehindProxy bool
	// Region is the region that buckets are reported to be in. Clients read an empty one as us-east-1. A request may be
	// signed for any region.
	Region string
	// VetRemoval, if it is set, is called before a bucket is deleted, and may refuse that with an ErrBusy.
	VetRemoval func(ctx context.Context, caller *engine.Access, disk string) error
	Log        *slog.Logger
}

type gateway struct {
	Options
	engine    *engine.Engine
	downloads *semaphore.Weighted
	messages  *budget
	// stallTimeout is the constant, but for tests.
	stallTimeout time.Duration
}

// Handler serves the S3 API over HTTP/1.1. Every request must be signed with a token's key pair.
func Handler(e *engine.Engine, opts Options) http.Handler {
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	opts.Domains = append([]string{"localhost"}, opts.Domains...)
	return &gateway{opts, e, semaphore.NewWeighted(downloadBytes), newBudget(), stallTimeout}
}

// request is the state of one S3 request.
type request struct {
	*http.Request
	g       *gateway
	w       http.ResponseWriter
	control *http.ResponseController
	id      string
	query   url.Values

	bucket, key string
	hosted      bool // the bucket is in the host name
	signature   *signature
	caller      *engine.Access
	objects     *engine.Objects // the objects of the request's bucket
	route       *route
	preflighted []string // the headers that a browser must have asked about
	form        *form    // set for a browser's POST of a form

	release       func()                    // returns the memory that the request has reserved
	closeDeadline atomic.Pointer[time.Time] // set once its token has ended
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, in *http.Request) {
	r := &request{
		Request: in, g: g, w: w, control: http.NewResponseController(w), id: rand.Text()[:16], release: func() {},
	}
	defer func() { r.release() }()
	w.Header()["X-Amz-Request-Id"], w.Header()["X-Content-Type-Options"] = []string{r.id}, []string{"nosniff"}
	_ = r.control.SetWriteDeadline(time.Time{}) // Clear the deadline of the connection's previous request.
	if r.ContentLength != 0 {                   // Limit how long net/http then spends draining an unread body.
		defer func() { _ = r.control.SetReadDeadline(time.Now().Add(closingTimeout)) }()
	}
	if err := r.serve(); err != nil {
		r.fail(err)
	}
}

func (r *request) serve() (err error) {
	if err := r.parse(); err != nil {
		return err
	}
	if r.Method == http.MethodOptions {
		return r.preflight()
	}
	r.allowAnyOrigin()
	if err := r.readForm(); err != nil {
		return err
	}
	if err := r.authenticate(); err != nil {
		return err
	} else if r.route, err = r.findRoute(); err != nil {
		return err
	}
	defer r.endWithToken()()
	if r.route.target != service && r.route.name != "CreateBucket" {
		if r.objects, err = r.open(r.bucket); err != nil {
			return err
		}
		if err := r.applyCORS(); err != nil {
			return err
		}
	}
	if err := cmp.Or(r.checkExpectedOwner(), r.checkEncryption()); err != nil {
		return err
	}
	return r.route.handle(r)
}

func (r *request) parse() (err error) {
	size := len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	if size > maxHeaders {
		return failf(codeHeadersTooLarge, "a request's URL and headers must total at most %d KiB", maxHeaders>>10)
	}
	if r.query, err = url.ParseQuery(r.URL.RawQuery); err != nil {
		return failf(gofakes3.ErrInvalidURI, "the query cannot be read: %v", err)
	}
	r.key = strings.TrimPrefix(r.URL.Path, "/")
	r.bucket, r.hosted = hostedBucket(r.Host, r.domains())
	if !r.hosted {
		r.bucket, r.key, _ = strings.Cut(r.key, "/")
	}
	if len(r.key) > engine.MaxKeyLength {
		return failf(gofakes3.ErrKeyTooLong, "a key must be at most %d bytes", engine.MaxKeyLength)
	}
	return nil
}

func (r *request) domains() []string {
	if listed := r.Header.Get(DomainsHeader); listed != "" && r.g.BehindProxy {
		return strings.Split(listed, ",")
	}
	return r.g.Domains
}

// hostedBucket returns the bucket that a virtual-hosted request names in its host. The longest matching domain wins.
func hostedBucket(host string, domains []string) (bucket string, hosted bool) {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	host = strings.ToLower(host)
	if first, rest, found := strings.Cut(host, "."); found {
		if _, err := netip.ParseAddr(rest); err == nil {
			return first, true
		}
	}
	for _, domain := range domains {
		if host == domain {
			return "", false
		}
		if before, found := strings.CutSuffix(host, "."+domain); found && (!hosted || len(before) < len(bucket)) {
			bucket, hosted = before, true
		}
	}
	return bucket, hosted
}

// refOf parses a bucket's name, which is DISK or DISK.CHECKPOINT.
func refOf(bucket string) (engine.Ref, error) {
	if strings.Contains(bucket, "@") {
		return engine.Ref{}, engine.CheckName(bucket)
	}
	return engine.ParseRef(strings.Replace(bucket, ".", "@", 1))
}

func bucketOf(ref engine.Ref) string { return strings.Replace(ref.String(), "@", ".", 1) }

func (r *request) open(bucket string) (*engine.Objects, error) {
	ref, err := refOf(bucket)
	if err != nil {
		return nil, failf(gofakes3.ErrNoSuchBucket, "a bucket's name must be DISK or DISK.CHECKPOINT: %v", err)
	}
	objects, err := r.caller.OpenObjects(engine.WithinTries(r.Context(), r.Header.Get(coppicev1.TryHeader)), ref)
	return objects, recode(err, engine.ErrNotFound, gofakes3.ErrNoSuchBucket)
}

// setHeader sets a response header, unless the value is empty. It keeps the name's case, to match S3's.
func (r *request) setHeader(name, value string) {
	if value != "" {
		r.w.Header()[name] = []string{value}
	}
}

func (r *request) reply(status int) error {
	r.extendDeadline(r.control.SetWriteDeadline)
	r.w.WriteHeader(status)
	return nil
}

// namespace is written as a plain attribute. If it were part of the root's name, encoding/xml would reset it on some
// inner elements.
var namespace = xml.Attr{Name: xml.Name{Local: "xmlns"}, Value: "http://s3.amazonaws.com/doc/2006-03-01/"}

// replyXML sends a message as the element with the given name.
func (r *request) replyXML(name string, message any) error {
	return r.sendXML(http.StatusOK, name, message, namespace)
}

func (r *request) sendXML(status int, name string, message any, attributes ...xml.Attr) error {
	r.setHeader("Content-Type", "application/xml")
	_ = r.reply(status)
	if r.Method != http.MethodHead { // A failed write means that the client has gone.
		_, _ = io.WriteString(r.w, xml.Header)
		_ = xml.NewEncoder(clientConn{r}).EncodeElement(message,
			xml.StartElement{Name: xml.Name{Local: name}, Attr: attributes})
	}
	return nil
}
