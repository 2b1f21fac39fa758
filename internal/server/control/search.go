package control

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/bmatcuk/doublestar/v4"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/disk/advice"
	"github.com/coppicefs/coppice/internal/project"
	"github.com/coppicefs/coppice/internal/protocol/rpc"
)

const (
	maxMatches      = 1000
	maxSearchedSize = 8 << 20
	maxPatternSize  = 1000
	// searchTime is how long one page may take.
	searchTime = 10 * time.Second
	// matchContext is how many bytes of a long line are kept on each side of a match's start.
	matchContext = 150
)

// search walks a state in order of name. Its cursor is a line number and a path, at which the next page starts.
type search struct {
	*coppicev1.SearchFilesResponse
	pattern  *regexp.Regexp
	glob     string
	limit    int
	deadline time.Time
	filter   *project.Filter // nil if everything is searched

	fromPath []string
	fromLine int
}

func (fileService) SearchFiles(
	ctx context.Context, r *coppicev1.SearchFilesRequest,
) (*coppicev1.SearchFilesResponse, error) {
	s, err := newSearch(r)
	if err != nil {
		return nil, err
	}
	return s.SearchFilesResponse, readFrozen(ctx, r.GetRef(), r.GetPath(), func(files *engine.Files, top target) error {
		tree, name := advice.NewTree(filesSource{ctx, files}), cmp.Or(top.path, ".")
		// Whoever names an excluded directory wants it searched.
		filter := project.NewFilter(tree.Root(), true)
		if !r.GetAll() && filter.Excludes(name, tree.Node(top.Attr)) == "" {
			s.filter = filter
		}
		s.visit(name, tree.Node(top.Attr))
		return tree.Err()
	})
}

func newSearch(r *coppicev1.SearchFilesRequest) (_ *search, err error) {
	s := &search{
		SearchFilesResponse: &coppicev1.SearchFilesResponse{}, glob: r.GetGlob(),
		limit: min(maxMatches, cmp.Or(int(r.GetLimit()), maxMatches)), deadline: time.Now().Add(searchTime),
	}
	if max(len(r.GetPattern()), len(s.glob)) > maxPatternSize {
		return nil, fmt.Errorf("%w: a pattern or a glob may have at most %d bytes", engine.ErrInvalid, maxPatternSize)
	}
	if s.pattern, err = regexp.Compile(r.GetPattern()); err != nil {
		return nil, fmt.Errorf("%w: %.300s", engine.ErrInvalid, err.Error())
	}
	if !doublestar.ValidatePattern(s.glob) {
		return nil, fmt.Errorf("%w: %.200q is not a glob, such as *.py", engine.ErrInvalid, s.glob)
	}
	position, err := rpc.DecodeCursor(r)
	if position == "" {
		return s, err
	}
	line, name, _ := strings.Cut(position, " ")
	s.fromPath = strings.Split(name, "/")
	if s.fromLine, err = strconv.Atoi(line); err != nil {
		return nil, rpc.ErrBadCursor
	}
	return s, nil
}

// visit reports whether the page has room for more.
func (s *search) visit(name string, n advice.Node) bool {
	firstLine, skip := s.startIn(name)
	if skip || s.filter != nil && s.filter.Excludes(name, n) != "" {
		return true
	}
	if time.Now().After(s.deadline) {
		return s.endPageAt(name, firstLine)
	}
	if n.IsFile() {
		return s.searchFile(name, n, firstLine)
	}
	for _, child := range n.Names() {
		if !s.visit(path.Join(name, child), n.Find(child)) {
			return false
		}
	}
	return true
}

// startIn returns the line of a file at which the page starts, or reports that all of a path lies before the page.
func (s *search) startIn(name string) (line int, skip bool) {
	if s.fromPath == nil || name == "." {
		return 1, false
	}
	names := strings.Split(name, "/")
	if slices.Equal(names, s.fromPath) {
		return s.fromLine, false
	}
	return 1, slices.Compare(names, s.fromPath[:min(len(names), len(s.fromPath))]) < 0
}

func (s *search) endPageAt(name string, line int) bool {
	s.NextCursor = rpc.EncodeCursor(fmt.Sprint(line, " ", name))
	return false
}

func (s *search) searchFile(name string, file advice.Node, firstLine int) bool {
	if s.glob != "" && !doublestar.MatchUnvalidated(s.glob, name) &&
		!doublestar.MatchUnvalidated(s.glob, path.Base(name)) {
		return true
	}
	text := file.Text(maxSearchedSize)
	if strings.Contains(text, "\x00") {
		return true
	}
	number := 0
	for line := range strings.Lines(text) {
		number++
		if number < firstLine {
			continue
		}
		if number > firstLine && time.Now().After(s.deadline) {
			return s.endPageAt(name, number)
		}
		line = strings.TrimRight(line, "\r\n")
		at := s.pattern.FindStringIndex(line)
		if at == nil {
			continue
		}
		if len(s.Matches) == s.limit {
			return s.endPageAt(name, number)
		}
		shown := line[max(0, at[0]-matchContext):min(len(line), at[0]+matchContext)]
		s.Matches = append(s.Matches, &coppicev1.SearchFilesResponse_Match{
			Path: []byte(name), Line: int64(number), Text: strings.Clone(validText(shown)),
		})
	}
	return true
}
