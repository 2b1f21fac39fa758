package packs

import (
	"context"
	"errors"

	"google.golang.org/protobuf/proto"

	"github.com/coppicefs/coppice/backends"
	"github.com/coppicefs/coppice/engine/internal/frame"
	"github.com/coppicefs/coppice/engine/internal/record"
)

// Two servers that want one store may have nothing in common but its bucket. So a server that is starting writes to the
// owner in one object, and the owner replies in another. Neither object is part of the store.
const (
	questionName = "QUESTION"
	answerName   = "ANSWER"
	maxMessage   = 4 << 10
)

func isMessage(name string) bool { return name == questionName || name == answerName }

// Ask replaces the question.
func (s *Store) Ask(ctx context.Context, question *record.Question) error {
	question.Version, question.Host = record.Version, hostName()
	return s.putMessage(ctx, questionName, question)
}

// Question reads a starting server's question from the bucket. It returns an empty one if that is missing or damaged.
func (s *Store) Question(ctx context.Context) (*record.Question, error) {
	question := &record.Question{}
	return question, s.getMessage(ctx, questionName, question)
}

// Reply replaces the answer.
func (s *Store) Reply(ctx context.Context, answer *record.Answer) error {
	answer.Version, answer.Host = record.Version, hostName()
	return s.putMessage(ctx, answerName, answer)
}

// Answer reads the owner's answer from the bucket. It returns an empty answer if that is missing or damaged.
func (s *Store) Answer(ctx context.Context) (*record.Answer, error) {
	answer := &record.Answer{}
	return answer, s.getMessage(ctx, answerName, answer)
}

// DeleteMessages deletes the question and the answer.
func (s *Store) DeleteMessages(ctx context.Context) error {
	if err := s.opts.Bucket.Delete(ctx, questionName); err != nil {
		return s.failed(err)
	}
	return s.failed(s.opts.Bucket.Delete(ctx, answerName))
}

func (s *Store) putMessage(ctx context.Context, name string, message proto.Message) error {
	content, err := proto.Marshal(message)
	if err != nil {
		return err
	}
	stored := frame.NewCodec(name, nil).AppendPlain(nil, content)
	_, err = s.opts.Bucket.Put(ctx, name, backends.Text(string(stored)), backends.Condition{})
	return s.failed(err)
}

// getMessage takes a damaged message for none, since its writer replaces it within a second if it is still there.
func (s *Store) getMessage(ctx context.Context, name string, message proto.Message) error {
	stored := make([]byte, maxMessage)
	found, err := s.opts.Bucket.Get(ctx, name, 0, stored)
	if errors.Is(err, backends.ErrNotFound) {
		return nil
	}
	if err != nil {
		return s.failed(err)
	}
	content, err := frame.NewCodec(name, nil).Open(stored[:found.Filled(0, len(stored))], 0)
	if err != nil || proto.Unmarshal(content, message) != nil {
		proto.Reset(message)
	}
	return nil
}
