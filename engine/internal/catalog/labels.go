package catalog

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
	"github.com/coppicefs/coppice/vfs"
)

// MaxLabels is how many labels one disk or checkpoint has, and MaxLabelBytes the length of all their keys and values.
const MaxLabels, MaxLabelBytes = 32, 1024

// Labels are a caller's own notes on a disk or a checkpoint. A key is 1 to 63 letters, digits and "._/-", and a value
// is any text.
type Labels map[string]string

// Match reports whether there is a label for each selector, which is KEY or KEY=VALUE.
func (l Labels) Match(selectors ...string) bool {
	for _, selector := range selectors {
		key, wanted, exact := strings.Cut(selector, "=")
		value, has := l[strings.TrimSpace(key)]
		if !has || exact && value != wanted {
			return false
		}
	}
	return true
}

var labelPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._/-]*$`)

// Check returns an ErrInvalid unless the labels can be stored.
func (l Labels) Check() error {
	total := 0
	for key, value := range l {
		if len(key) > vfs.MaxNameLength || !labelPattern.MatchString(key) {
			return errs.New(errs.ErrInvalid,
				"%.80q is not a label's key: use 1 to 63 letters, digits and '._/-', starting with a letter or a digit",
				key)
		}
		if !utf8.ValidString(value) {
			return errs.New(errs.ErrInvalid, "the value of label %q is not UTF-8", key)
		}
		total += len(key) + len(value)
	}
	if len(l) > MaxLabels || total > MaxLabelBytes {
		return errs.New(errs.ErrInvalid,
			"a disk or a checkpoint has at most %d labels, of %d bytes in all", MaxLabels, MaxLabelBytes)
	}
	return nil
}

// LabelsOf returns nil if there are none.
func LabelsOf(info *record.Entry) Labels {
	if len(info.GetLabels()) == 0 {
		return nil
	}
	labels := Labels{}
	for _, label := range info.GetLabels() {
		labels[label.GetKey()] = label.GetValue()
	}
	return labels
}

// Relabel removes some of a record's labels, and then adds others.
func Relabel(info *record.Entry, remove []string, add Labels) error {
	if len(remove)+len(add) == 0 {
		return nil
	}
	all := Labels{}
	maps.Copy(all, LabelsOf(info))
	for _, key := range remove {
		key = strings.TrimSpace(key)
		if err := (Labels{key: ""}).Check(); err != nil {
			return err
		}
		delete(all, key)
	}
	maps.Copy(all, add)
	info.Labels = nil
	for _, key := range slices.Sorted(maps.Keys(all)) {
		info.Labels = append(info.Labels, &record.Entry_Label{Key: key, Value: all[key]})
	}
	return all.Check()
}
