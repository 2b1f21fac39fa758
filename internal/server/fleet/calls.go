package fleet

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"net"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/internal/server/fleet/internal/message"
)

const (
	// protocol rises when a cluster of an earlier release could misread a call.
	protocol        = 1
	maxMessageBytes = 64 << 20

	// quickTimeout is for a call that a cluster answers from memory, and callTimeout for one that may flush.
	quickTimeout = 3 * time.Second
	callTimeout  = time.Minute
)

// ask makes a call to a member, which may be this cluster, and returns its answer.
func ask[A proto.Message](ctx context.Context, f *Fleet, to *message.Member, call proto.Message) (A, error) {
	var none A
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	answer, err := f.call(ctx, to, call)
	if err != nil {
		return none, err
	}
	typed, ok := answer.(A)
	if !ok {
		return none, errs.New(engine.ErrInvalid, "cluster %s gave an answer of the wrong type", to.GetName())
	}
	return typed, nil
}

// askDirectory is ask for the member that holds the directory.
func askDirectory[A proto.Message](ctx context.Context, f *Fleet, call proto.Message) (A, error) {
	var none A
	m, err := f.requireMember(ctx)
	if err != nil {
		return none, err
	}
	holder := m.GetView().Member(m.GetView().GetDirectory())
	answer, err := ask[A](ctx, f, holder, call)
	if silent, ok := errors.AsType[unreachable](err); ok && holder != m.Me() {
		return none, fmt.Errorf("the fleet's directory is down, so nothing can be placed or moved until it is "+
			"back: %w", silent)
	}
	return answer, err
}

// reply is one member's answer to a call that several were given.
type reply[A any] struct {
	from   *message.Member
	answer A
	err    error
}

// askEach makes a quick call to several members at once, and yields their replies as they come.
func askEach[A proto.Message](
	ctx context.Context, f *Fleet, members []*message.Member, call proto.Message,
) iter.Seq[reply[A]] {
	return func(yield func(reply[A]) bool) {
		ctx, cancel := context.WithTimeout(ctx, quickTimeout)
		defer cancel()
		replies := make(chan reply[A], len(members))
		for _, m := range members {
			go func() {
				answer, err := ask[A](ctx, f, m, call)
				replies <- reply[A]{m, answer, err}
			}()
		}
		for range members {
			if !yield(<-replies) {
				return
			}
		}
	}
}

// tell makes a call to several members, and waits until each has answered or failed to.
func (f *Fleet) tell(ctx context.Context, members []*message.Member, call proto.Message) {
	for r := range askEach[*message.Done](ctx, f, members, call) {
		if r.err != nil {
			f.opts.Log.Debug("a cluster was not told of a change", "cluster", r.from.GetName(), "error", r.err)
		}
	}
}

func (f *Fleet) call(ctx context.Context, to *message.Member, call proto.Message) (proto.Message, error) {
	if self := f.membership.Load().GetSelf(); self != 0 && to.GetId() == self {
		return f.answer(ctx, self, call)
	}
	conn, answer, err := f.open(ctx, to, call)
	if err != nil {
		return nil, err
	}
	_ = conn.Close()
	return answer, nil
}

// open makes a call to another cluster, and returns the connection with the answer.
func (f *Fleet) open(ctx context.Context, to *message.Member, call proto.Message) (net.Conn, proto.Message, error) {
	body, err := anypb.New(call)
	if err != nil {
		return nil, nil, err
	}
	conn, err := f.opts.Dial(ctx, clusterOf(to))
	if err != nil {
		return nil, nil, unreachable{to.GetName(), err}
	}
	request := &message.Request{
		Protocol: protocol, To: to.GetId(), From: f.membership.Load().GetSelf(), View: f.routingView(), Call: body,
	}
	response := &message.Response{}
	if err := exchange(ctx, conn, request, response); err != nil {
		_ = conn.Close()
		return nil, nil, unreachable{to.GetName(), err}
	}
	_ = f.adopt(ctx, response.GetView()) // followView tries again, and whatever needs that view checks for it.
	answer, err := answerIn(response)
	if err != nil {
		_ = conn.Close()
		return nil, nil, err
	}
	return conn, answer, nil
}

func exchange(ctx context.Context, conn net.Conn, request *message.Request, response *message.Response) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := writeMessage(conn, request)
	if err == nil {
		err = readMessage(conn, response)
	}
	if !stop() {
		return errors.New("it did not answer in time")
	}
	return err
}

// unreachable is the error of a call that got no answer. The call may have taken effect all the same.
type unreachable struct {
	cluster string
	cause   error
}

func (u unreachable) Error() string {
	return "cluster " + u.cluster + " cannot be reached: " + u.cause.Error()
}

func (u unreachable) Is(kind error) bool {
	return kind == engine.ErrUnavailable || kind == engine.ErrWrongKey && errors.Is(u.cause, kind)
}

func writeMessage(w io.Writer, m proto.Message) error {
	framed, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, 4), m)
	if err != nil {
		return err
	}
	binary.BigEndian.PutUint32(framed, uint32(len(framed)-4))
	_, err = w.Write(framed)
	return err
}

// readMessage reads no byte past the message's end.
func readMessage(r io.Reader, m proto.Message) error {
	var length uint32
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return err
	}
	if length > maxMessageBytes {
		return errs.New(engine.ErrTooLarge, "a message of %d bytes is too large", length)
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(r, body); err != nil {
		return err
	}
	return proto.Unmarshal(body, m)
}

// kinds are the kinds of error that keep their meaning between clusters. Each is sent as its text.
var kinds = []error{
	engine.ErrWrongKey, engine.ErrUnavailable, engine.ErrBucket, engine.ErrNotFound, engine.ErrExists,
	engine.ErrInvalid, engine.ErrBusy, engine.ErrReadOnly, engine.ErrDenied, engine.ErrRetained, engine.ErrStale,
	engine.ErrNoSpace, engine.ErrQuota, engine.ErrTooLarge, engine.ErrWouldLose, engine.ErrDamaged,
	engine.ErrNewerFormat,
}

// responseWith makes the response that carries an answer or an error.
func responseWith(answer proto.Message, err error) *message.Response {
	response := &message.Response{}
	if err == nil {
		response.Answer, err = anypb.New(answer)
	}
	if err == nil {
		return response
	}
	response.Error = errorText(err)
	if isTransient(err) {
		response.Kind = engine.ErrUnavailable.Error()
	}
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			response.Kind = kind.Error()
			break
		}
	}
	return response
}

// answerIn is the inverse of responseWith.
func answerIn(response *message.Response) (proto.Message, error) {
	if response.GetAnswer() != nil {
		return response.GetAnswer().UnmarshalNew()
	}
	for _, kind := range kinds {
		if kind.Error() == response.GetKind() {
			return nil, errs.New(kind, "%s", response.GetError())
		}
	}
	return nil, errors.New(response.GetError())
}

// errorText returns an error's text as a message may carry it, or "" for no error.
func errorText(err error) string {
	if err == nil {
		return ""
	}
	return strings.ToValidUTF8(engine.Redact(err.Error()), "?")
}

func clusterOf(m *message.Member) Cluster {
	return Cluster{Name: m.GetName(), Region: m.GetRegion(), URLs: m.GetUrls()}
}
