package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"unicode/utf8"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

type readFileInput struct {
	Ref    string `json:"ref" jsonschema:"a disk, or DISK@CHECKPOINT"`
	Path   string `json:"path" jsonschema:"from the disk's root"`
	Offset int64  `json:"offset,omitempty" jsonschema:"in bytes; the next_offset of the same call, for the next page"`
}

// readFileOutput has either text or base64.
type readFileOutput struct {
	Text       *string `json:"text,omitempty"`
	Base64     []byte  `json:"base64,omitempty"`
	Size       int64   `json:"size"`
	NextOffset int64   `json:"next_offset,omitempty"`
}

func (a *app) readFileTool(ctx context.Context, in readFileInput) (any, error) {
	stream, err := a.client.ReadFile(ctx, &coppicev1.ReadFileRequest{
		Ref: in.Ref, Path: []byte(pathOnDisk(in.Path)), Offset: in.Offset, Length: maxTextBytes,
	})
	if err != nil {
		return nil, err
	}
	var out readFileOutput
	var content []byte
	for stream.Receive() {
		content, out.Size = append(content, stream.Msg().GetData()...), stream.Msg().GetSize()
	}
	if in.Offset+int64(len(content)) < out.Size {
		content = untilLastLine(content)
		out.NextOffset = in.Offset + int64(len(content))
	}
	if utf8.Valid(content) && bytes.IndexByte(content, 0) < 0 {
		out.Text = new(string(content))
	} else {
		out.Base64 = content
	}
	return out, stream.Err()
}

// untilLastLine ends a page after a newline, or else before the last character, which may be incomplete.
func untilLastLine(page []byte) []byte {
	if end := bytes.LastIndexByte(page, '\n'); end >= 0 {
		return page[:end+1]
	}
	for end := len(page) - 1; end > 0 && end >= len(page)-utf8.UTFMax; end-- {
		if utf8.RuneStart(page[end]) {
			return page[:end]
		}
	}
	return page
}

type listFilesInput struct {
	Ref  string `json:"ref" jsonschema:"a disk, or DISK@CHECKPOINT"`
	Path string `json:"path,omitempty" jsonschema:"a directory; by default the disk's root"`
	pageInput
}

type listedFile struct {
	Name string `json:"name"`
	Type string `json:"type"`
	Mode string `json:"mode"`
	Size int64  `json:"size"`
}

var typeNames = map[uint32]string{syscall.S_IFREG: "file", syscall.S_IFDIR: "directory", syscall.S_IFLNK: "symlink"}

func (a *app) listFilesTool(ctx context.Context, in listFilesInput) (any, error) {
	stream, err := a.client.ListFiles(ctx,
		&coppicev1.ListFilesRequest{Ref: in.Ref, Path: []byte(pathOnDisk(in.Path)), Limit: maxItems, Cursor: in.Cursor})
	if err != nil {
		return nil, err
	}
	out := struct {
		Files []listedFile `json:"files"`
		pageOutput
	}{Files: []listedFile{}}
	for stream.Receive() {
		for _, f := range stream.Msg().GetFiles() {
			kind := cmp.Or(typeNames[f.GetMode()&syscall.S_IFMT], "special")
			out.Files = append(out.Files,
				listedFile{string(f.GetName()), kind, fmt.Sprintf("%04o", f.GetMode()&^syscall.S_IFMT), f.GetSize()})
		}
		out.pageOutput = pageBefore(stream.Msg().GetNextCursor())
	}
	slices.SortFunc(out.Files, func(a, b listedFile) int { return strings.Compare(a.Name, b.Name) })
	return out, stream.Err()
}

type searchFilesInput struct {
	Ref     string `json:"ref" jsonschema:"a disk, or DISK@CHECKPOINT"`
	Pattern string `json:"pattern" jsonschema:"a regular expression, in RE2's syntax; start with (?i) to ignore case"`
	Path    string `json:"path,omitempty" jsonschema:"a directory or a file; by default the whole disk"`
	Glob    string `json:"glob,omitempty" jsonschema:"only files with such a name, as in *.py"`
	All     bool   `json:"all,omitempty" jsonschema:"also search .git, ignored files, packages and caches"`
	pageInput
}

func (a *app) searchFilesTool(ctx context.Context, in searchFilesInput) (any, error) {
	response, err := a.client.SearchFiles(ctx, &coppicev1.SearchFilesRequest{
		Ref: in.Ref, Path: []byte(pathOnDisk(in.Path)), Pattern: in.Pattern, Glob: in.Glob, All: in.All,
		Limit: maxItems, Cursor: in.Cursor,
	})
	type match struct {
		Path string `json:"path"`
		Line int64  `json:"line"`
		Text string `json:"text"`
	}
	matches := result.List(response.GetMatches(), func(m *coppicev1.SearchFilesResponse_Match) match {
		return match{string(m.GetPath()), m.GetLine(), m.GetText()}
	})
	return struct {
		Matches []match `json:"matches"`
		pageOutput
	}{matches, pageBefore(response.GetNextCursor())}, err
}

type writeFileInput struct {
	Disk   string  `json:"disk"`
	Path   string  `json:"path" jsonschema:"from the disk's root"`
	Text   *string `json:"text,omitempty" jsonschema:"the whole new content"`
	Base64 *string `json:"base64,omitempty" jsonschema:"the same, for a file that is not text"`
}

func (in writeFileInput) content() ([]byte, error) {
	switch {
	case (in.Text == nil) == (in.Base64 == nil):
		return nil, errors.New("give the file's content as either text or base64")
	case in.Text != nil:
		return []byte(*in.Text), nil
	}
	return base64.StdEncoding.DecodeString(*in.Base64)
}

func (a *app) writeFileTool(ctx context.Context, in writeFileInput) (any, error) {
	const messageBytes = 1 << 20
	content, err := in.content()
	if err != nil {
		return nil, err
	}
	stream, err := a.client.WriteFile(ctx)
	if err != nil {
		return nil, err
	}
	next := &coppicev1.WriteFileRequest{Disk: in.Disk, Path: []byte(pathOnDisk(in.Path)), Size: int64(len(content))}
	for {
		n := min(len(content), messageBytes)
		next.Data, next.End, content = content[:n], n == len(content), content[n:]
		if err := stream.Send(next); err != nil && !errors.Is(err, io.EOF) { // After EOF, the response has the reason.
			return nil, err
		}
		if next.GetEnd() {
			break
		}
		next = &coppicev1.WriteFileRequest{}
	}
	response, err := stream.CloseAndReceive()
	return map[string]int64{"size": response.GetSize()}, err
}

type removeFileInput struct {
	Disk string `json:"disk"`
	Path string `json:"path" jsonschema:"from the disk's root"`
}

func (a *app) removeFileTool(ctx context.Context, in removeFileInput) (any, error) {
	_, err := a.client.RemoveFile(ctx, &coppicev1.RemoveFileRequest{Disk: in.Disk, Path: []byte(pathOnDisk(in.Path))})
	return map[string]string{"removed": in.Path}, err
}
