package s3gw

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// These limit the number of tags on an object, and the characters in a tag's name and in its value.
const maxTags, maxTagName, maxTagValue = 10, 128, 256

// parseTags reads the header that gives a new object its tags.
func parseTags(header string) (tags []engine.Pair, err error) {
	values, err := url.ParseQuery(header)
	if err != nil {
		return nil, failf(gofakes3.ErrInvalidArgument, "x-amz-tagging must be written like a URL's query")
	}
	for name := range values {
		for _, value := range values[name] {
			tags = append(tags, engine.Pair{Name: name, Value: value})
		}
	}
	return tags, sortTags(tags)
}

func tagsIn(message gofakes3.Tagging) (tags []engine.Pair, err error) {
	for _, tag := range message.TagSet.Tags {
		tags = append(tags, engine.Pair{Name: tag.Key, Value: tag.Value})
	}
	return tags, sortTags(tags)
}

// sortTags sorts tags by name, and checks that they are valid.
func sortTags(tags []engine.Pair) error {
	if len(tags) > maxTags {
		return failf(gofakes3.ErrInvalidTag, "an object may have at most %d tags", maxTags)
	}
	slices.SortFunc(tags, func(a, b engine.Pair) int { return cmp.Compare(a.Name, b.Name) })
	for i, tag := range tags {
		switch both := tag.Name + " " + tag.Value; {
		case tag.Name == "" || utf8.RuneCountInString(tag.Name) > maxTagName ||
			utf8.RuneCountInString(tag.Value) > maxTagValue:
			return failf(gofakes3.ErrInvalidTag,
				"a tag's name must be 1 to %d characters, and its value at most %d", maxTagName, maxTagValue)
		case !utf8.ValidString(both) || strings.ContainsFunc(both, unicode.IsControl):
			return failf(gofakes3.ErrInvalidTag, "a tag must be UTF-8, with no control characters")
		case i > 0 && tag.Name == tags[i-1].Name:
			return failf(gofakes3.ErrInvalidTag, "the tag %q is given twice", tag.Name)
		}
	}
	return nil
}

func (r *request) getTags() error {
	d, err := r.describe(false)
	if err != nil {
		return err
	}
	var message struct{ TagSet gofakes3.TagSet }
	for _, tag := range d.Tags {
		message.TagSet.Tags = append(message.TagSet.Tags, gofakes3.Tag{Key: tag.Name, Value: tag.Value})
	}
	r.setVersion(d.Object)
	return r.replyXML("Tagging", message)
}

func (r *request) putTags() error {
	var message gofakes3.Tagging
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	tags, err := tagsIn(message)
	if err != nil {
		return err
	}
	return r.changeVersion(http.StatusOK, func(ref engine.ObjectRef) (engine.Object, error) {
		return r.objects.SetTags(ref, tags)
	})
}

func (r *request) deleteTags() error {
	return r.changeVersion(http.StatusNoContent, func(ref engine.ObjectRef) (engine.Object, error) {
		return r.objects.SetTags(ref, nil)
	})
}

// changeVersion applies a change to the version that the request names.
func (r *request) changeVersion(status int, change func(engine.ObjectRef) (engine.Object, error)) error {
	ref, err := r.ref()
	if err != nil {
		return err
	}
	changed, err := change(ref)
	if err := r.requireObject(changed, err); err != nil {
		return err
	}
	r.setVersion(changed)
	return r.reply(status)
}
