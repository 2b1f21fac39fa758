package routing

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/backoff"
	"github.com/coppicefs/coppice/internal/server/control"
	"github.com/coppicefs/coppice/internal/server/fleet"
	"github.com/coppicefs/coppice/internal/server/proxy"
)

// exchange is one request on its way to its tenant's cluster.
type exchange struct {
	*surface
	w          http.ResponseWriter
	r          *http.Request
	claim      Claim
	idempotent bool // set if the request only reads, or its id keeps it from taking effect twice
}

// errAgain is the outcome of an attempt that has not answered its request, and after which another one is safe.
var errAgain = errors.New("the cluster that was tried did not serve the tenant")

// retries spaces out the attempts at one request.
type retries struct {
	delays   backoff.Backoff
	deadline time.Time
}

func newRetries() *retries {
	return &retries{delays: backoff.Backoff{First: time.Millisecond, Max: 200 * time.Millisecond}}
}

// wait returns false once it is time to give up. The time counts from the first failure.
func (r *retries) wait(ctx context.Context) bool {
	const patience = 3 * time.Second
	if r.deadline.IsZero() {
		r.deadline = time.Now().Add(patience)
	}
	return time.Now().Before(r.deadline) && r.delays.Wait(ctx) == nil
}

func (x *exchange) route() {
	var stale string
	for retries := newRetries(); ; {
		to, err := x.locate(x.r.Context(), x.claim, stale)
		switch {
		case err != nil:
		case to.Local:
			err = x.serveHere(to.Tenant != "")
		case x.isExcluded(to):
			x.redirect(to)
		case x.isAboutThisNode():
			err = x.serveOwn(to.Cluster)
		default:
			err = x.forward(to.Cluster)
		}
		if err == nil {
			return
		}
		if !errors.Is(err, errAgain) || !retries.wait(x.r.Context()) {
			x.giveUp(err)
			return
		}
		stale = to.Cluster.Name
	}
}

// giveUp answers with an error that clients retry. Only the operator is told the cause, which may name clusters.
func (x *exchange) giveUp(cause error) {
	cause = cmp.Or(x.r.Context().Err(), cause)
	err := x.errUnreachable(cause)
	if x.service == operatorService && x.claim.Token == "" {
		err = fmt.Errorf("%w (%w)", err, cause)
	}
	x.refuse(connect.CodeUnavailable, err)
}

func (x *exchange) refuse(code connect.Code, cause error) {
	if x.service == s3Service {
		proxy.RefuseS3(x.w, x.r, code, cause)
	} else {
		proxy.Refuse(x.w, x.r, code, cause)
	}
}

// statusesOfAMove are those with which a request may fail because its tenant has left. All but 503 mean that it was
// refused, and so had no effect.
var statusesOfAMove = []int{
	http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusServiceUnavailable,
}

// serveHere passes the request to the node's own handler. If its tenant was here, and the request fails because the
// tenant has left since, serveHere returns an error in place of that answer.
func (x *exchange) serveHere(wasHere bool) error {
	if !wasHere {
		x.own.ServeHTTP(x.w, x.r)
		return nil
	}
	if !proxy.BufferBody(x.w, x.r) {
		return nil
	}
	ctx, a := x.r.Context(), &proxy.Attempt{}
	status := proxy.Try(x.own, x.w, a.Begin(ctx, x.r), func(status int) bool {
		return slices.Contains(statusesOfAMove, status) && !x.isHere(ctx, x.claim)
	})
	if status == 0 {
		return nil
	}
	if a.Withdraw() && (x.idempotent || a.Streams() || status != http.StatusServiceUnavailable) {
		return errAgain
	}
	return engine.ErrMoved
}

type destinationKey struct{}

// destination tells the transport what to dial.
type destination struct {
	cluster fleet.Cluster
	service string
}

func (x *exchange) forward(to fleet.Cluster) error {
	if !proxy.BufferBody(x.w, x.r) {
		return nil
	}
	w := x.w
	if x.service == s3Service {
		w = proxy.S3HeaderCase{ResponseWriter: w}
	}
	return proxy.Forward(w, x.r, func(out *http.Request) (*http.Response, error) {
		response, err := x.send(to, out)
		if err == nil && x.service == controlService && isAuthenticated(response) {
			response.Header.Set(coppicev1.RouteHeader, strings.Join(to.URLs, ","))
		}
		return response, err
	})
}

// send makes one attempt at a request on another cluster.
func (x *exchange) send(to fleet.Cluster, in *http.Request) (*http.Response, error) {
	a := &proxy.Attempt{}
	r := a.BeginRemote(context.WithValue(in.Context(), destinationKey{}, destination{to, x.service}), in)
	// The host only chooses a pool of connections.
	r.URL.Scheme, r.URL.Host = "http", strings.TrimPrefix(x.service, servicePrefix)+"."+to.Name
	x.describeOrigin(r.Header, x.r)
	response, err := x.transport.RoundTrip(r)
	_, hadNoEffect := errors.AsType[dialError](err)
	if err == nil && response.StatusCode != http.StatusMisdirectedRequest {
		return response, nil
	}
	if err == nil {
		hadNoEffect, err = true, errors.Join(fmt.Errorf("cluster %s refused", to.Name), response.Body.Close())
	}
	if (hadNoEffect || x.idempotent) && a.Withdraw() && !errors.Is(err, engine.ErrWrongKey) {
		return nil, fmt.Errorf("%w: %w", errAgain, err)
	}
	return nil, err
}

// isAuthenticated reports whether a response proves that its request's token was accepted. A stream's status is 200
// even if it was refused.
func isAuthenticated(r *http.Response) bool {
	kind, _, _ := strings.Cut(r.Header.Get("Content-Type"), ";")
	isUnary := kind == "application/proto" || kind == "application/json"
	return r.StatusCode == http.StatusSwitchingProtocols || r.StatusCode == http.StatusOK && isUnary ||
		r.Header.Get(coppicev1.TenantHeader) != ""
}

// redirect answers a request whose tenant excludes this region. An S3 request is only refused, since its signature
// covers this node's host name.
func (x *exchange) redirect(to fleet.Route) {
	if x.service == s3Service {
		x.refuse(connect.CodePermissionDenied, x.errExcluded())
		return
	}
	urls := strings.Join(to.Cluster.URLs, ",")
	cause := fmt.Errorf("%w, at %s", x.errExcluded(), urls)
	if x.service == operatorService {
		x.refuse(connect.CodeFailedPrecondition, cause)
		return
	}
	conn, v, err := x.askToVouch(x.r.Context(), errand{Origin: x.r.RemoteAddr, Claim: Claim{Token: x.claim.Token}})
	if err == nil {
		_ = conn.Close() // One verdict is enough.
	}
	switch {
	case errors.Is(err, engine.ErrBadToken):
		x.refuse(connect.CodeUnauthenticated, err)
	case err != nil:
		x.refuse(connect.CodeUnavailable, err)
	case !v.Admin && v.Tenant != to.Tenant:
		x.refuse(connect.CodePermissionDenied, errors.New("only an administrator may do that"))
	default:
		proxy.SkipBody(x.w)
		x.w.Header().Set(coppicev1.RouteHeader, urls)
		x.w.Header().Set("Location", strings.TrimSuffix(to.Cluster.URLs[0], "/")+x.r.URL.RequestURI())
		x.w.Header().Set("Content-Type", "application/json")
		x.w.WriteHeader(http.StatusTemporaryRedirect)
		// A client that cannot follow the redirect shows this.
		refusal := map[string]any{"code": connect.CodeFailedPrecondition, "message": cause.Error()}
		_ = json.NewEncoder(x.w).Encode(refusal) // A failure means that the client has gone.
	}
}

// isAboutThisNode reports whether the request is about this node's mounts, or its paths.
func (x *exchange) isAboutThisNode() bool {
	isRemoteStatus := x.service == controlService && x.r.URL.Path == coppicev1.NodeServiceGetStatusProcedure
	return x.service != s3Service && slices.Contains(control.OwnProcedures, x.r.URL.Path) && !isRemoteStatus
}

// serveOwn serves such a request here, once the tenant's cluster has said who sent it.
func (x *exchange) serveOwn(to fleet.Cluster) error {
	far := coppicev1.NewNodeServiceClient(asSender{x, to}, "http://cluster")
	status, err := far.GetStatus(x.r.Context(), &coppicev1.GetStatusRequest{})
	if err != nil && !connect.IsWireError(err) {
		return err
	}
	_ = http.NewResponseController(x.w).SetReadDeadline(time.Now().Add(proxy.BodyTimeout))
	control.OwnHandler(x.opts.Node,
		func(*http.Request) coppicev1.NodeServiceClient { return knownStatus{far, status, err} },
		func(*http.Request) bool { return false },
	).ServeHTTP(x.w, x.r)
	return nil
}

// asSender calls another cluster with the credentials of an exchange's sender.
type asSender struct {
	*exchange
	to fleet.Cluster
}

func (s asSender) Do(r *http.Request) (*http.Response, error) {
	for _, name := range []string{"Authorization", coppicev1.TenantHeader} {
		r.Header[name] = s.r.Header[name]
	}
	return s.send(s.to, r)
}

// knownStatus repeats one answer to GetStatus.
type knownStatus struct {
	coppicev1.NodeServiceClient
	status *coppicev1.GetStatusResponse
	err    error
}

func (k knownStatus) GetStatus(context.Context, *coppicev1.GetStatusRequest) (*coppicev1.GetStatusResponse, error) {
	return k.status, k.err
}
