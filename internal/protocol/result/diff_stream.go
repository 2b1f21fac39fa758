package result

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// DiffWriter writes the JSON of a Diff part by part, so that its memory does not grow with the diff. The JSON is
// incomplete until Finish is called.
type DiffWriter struct {
	listWriter
	first    *coppicev1.DiffResponse
	summary  DiffSummary
	inRanges bool // It is set once the list of changes has ended.
}

// NewDiffWriter returns a DiffWriter that writes nothing until it is given a part.
func NewDiffWriter(out io.Writer) *DiffWriter {
	return &DiffWriter{listWriter: listWriter{out: bufio.NewWriter(out)}}
}

// Add writes the next part. No change may come after a range.
func (w *DiffWriter) Add(part *coppicev1.DiffResponse) error {
	if w.first == nil {
		w.first = &coppicev1.DiffResponse{OldSize: part.GetOldSize(), Size: part.GetSize()}
		w.printf("{\n  \"kind\": %q,\n  \"changes\": [", part.GetKind())
	}
	w.summary = DiffSummaryOf(part)
	for _, c := range part.GetChanges() {
		if err := w.writeItem(ChangeOf(c)); err != nil {
			return err
		}
	}
	for _, r := range part.GetRanges() {
		w.beginRanges()
		if err := w.writeItem(Range{r.GetOffset(), r.GetLength()}); err != nil {
			return err
		}
	}
	return w.out.Flush()
}

// Finish ends the JSON, after at least one part.
func (w *DiffWriter) Finish() error {
	w.beginRanges()
	w.endList()
	w.printf(",\n  \"old_size\": %d,\n  \"size\": %d", w.first.GetOldSize(), w.first.GetSize())
	return w.endWith(w.summary)
}

func (w *DiffWriter) beginRanges() {
	if w.inRanges {
		return
	}
	w.endList()
	w.printf(",\n  \"ranges\": [")
	w.inRanges = true
}

// listWriter writes the lists of a top-level JSON object item by item, in the layout that JSON gives them.
type listWriter struct {
	out      *bufio.Writer // It keeps its first error, which Flush returns.
	hasItems bool          // It is set once the open list has an item.
}

func (w *listWriter) writeItem(item any) error {
	const indent = "    "
	text, err := JSON(item)
	if err != nil {
		return err
	}
	var indented bytes.Buffer
	if err := json.Indent(&indented, bytes.TrimSpace(text), indent, "  "); err != nil {
		return err
	}
	if w.hasItems {
		w.printf(",")
	}
	w.hasItems = true
	w.printf("\n%s%s", indent, indented.Bytes())
	return nil
}

func (w *listWriter) endList() {
	if w.hasItems {
		w.printf("\n  ")
	}
	w.printf("]")
	w.hasItems = false
}

// endWith ends the object with the fields of a struct.
func (w *listWriter) endWith(fields any) error {
	text, err := JSON(fields)
	if err != nil {
		return err
	}
	w.printf(",%s", bytes.TrimPrefix(text, []byte("{")))
	return w.out.Flush()
}

func (w *listWriter) printf(format string, args ...any) { _, _ = fmt.Fprintf(w.out, format, args...) }
