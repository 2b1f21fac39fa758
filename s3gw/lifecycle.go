package s3gw

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"time"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// A rule deletes data, so any element that is not understood refuses the whole configuration. Otherwise a misspelt
// filter would cover every object.

type lifecycleConfiguration struct {
	Rules   []lifecycleRule `xml:"Rule"`
	Unknown *unknownElement `xml:",any"`
}

type lifecycleRule struct {
	ID                             string
	Prefix                         *string
	Filter                         *lifecycleFilter
	Status                         string
	Expiration                     *expiration
	NoncurrentVersionExpiration    *noncurrentExpiration
	AbortIncompleteMultipartUpload *uploadExpiration
	Unknown                        *unknownElement `xml:",any"`
}

type lifecycleFilter struct {
	Prefix                                    *string
	Tag                                       []gofakes3.Tag
	ObjectSizeGreaterThan, ObjectSizeLessThan *int64
	And                                       *lifecycleFilter
	Unknown                                   *unknownElement `xml:",any"`
}

type expiration struct {
	Days                      *int
	Date                      *time.Time
	ExpiredObjectDeleteMarker bool            `xml:",omitempty"`
	Unknown                   *unknownElement `xml:",any"`
}

type noncurrentExpiration struct {
	NoncurrentDays          int
	NewerNoncurrentVersions int             `xml:",omitempty"`
	Unknown                 *unknownElement `xml:",any"`
}

type uploadExpiration struct{ DaysAfterInitiation int }

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}

// pointerTo returns nil for a zero value.
func pointerTo[T comparable](value T) *T {
	if value == *new(T) {
		return nil
	}
	return &value
}

func (f lifecycleFilter) conditions() int {
	n := len(f.Tag)
	for _, given := range []bool{f.Prefix != nil, f.ObjectSizeGreaterThan != nil, f.ObjectSizeLessThan != nil} {
		if given {
			n++
		}
	}
	return n
}

func (m lifecycleRule) decode() (rule engine.LifecycleRule, err error) {
	filter, expires := valueOf(m.Filter), valueOf(m.Expiration)
	if filter.And != nil && filter.conditions() == 0 {
		filter = *filter.And
	}
	noncurrent, upload := m.NoncurrentVersionExpiration, m.AbortIncompleteMultipartUpload
	switch {
	case m.Status != "Enabled" && m.Status != "Disabled":
		return rule, failf(gofakes3.ErrMalformedXML, "a rule's status must be Enabled or Disabled")
	case (m.Prefix == nil) == (m.Filter == nil) || filter.And != nil:
		return rule, failf(gofakes3.ErrMalformedXML,
			"a rule needs either a prefix or a filter, with all of its conditions in one place")
	case expires.Days != nil && *expires.Days <= 0, noncurrent != nil && noncurrent.NoncurrentDays <= 0,
		upload != nil && upload.DaysAfterInitiation <= 0:
		return rule, failf(gofakes3.ErrInvalidArgument, "a number of days must be more than zero")
	case filter.ObjectSizeLessThan != nil && *filter.ObjectSizeLessThan <= 0,
		valueOf(filter.ObjectSizeGreaterThan) < 0, valueOf(filter.ObjectSizeGreaterThan) == math.MaxInt64:
		return rule, failf(gofakes3.ErrInvalidArgument, "a rule's size is out of range")
	}
	rule = engine.LifecycleRule{
		ID: cmp.Or(m.ID, rand.Text()), Disabled: m.Status == "Disabled",
		Prefix: valueOf(cmp.Or(m.Prefix, filter.Prefix)), BarePrefix: m.Prefix != nil,
		SmallerThan: valueOf(filter.ObjectSizeLessThan),
		Days:        valueOf(expires.Days), Date: valueOf(expires.Date),
		RemovesMarkers: expires.ExpiredObjectDeleteMarker,
		NoncurrentDays: valueOf(noncurrent).NoncurrentDays, KeepNoncurrent: valueOf(noncurrent).NewerNoncurrentVersions,
		UploadDays: valueOf(upload).DaysAfterInitiation,
	}
	if filter.ObjectSizeGreaterThan != nil {
		rule.MinSize = *filter.ObjectSizeGreaterThan + 1
	}
	for _, tag := range filter.Tag {
		rule.Tags = append(rule.Tags, engine.Pair{Name: tag.Key, Value: tag.Value})
	}
	return rule, sortTags(rule.Tags)
}

func encodeLifecycleRule(rule engine.LifecycleRule) lifecycleRule {
	filter := &lifecycleFilter{Prefix: pointerTo(rule.Prefix), ObjectSizeLessThan: pointerTo(rule.SmallerThan)}
	if rule.MinSize > 0 {
		filter.ObjectSizeGreaterThan = new(rule.MinSize - 1)
	}
	for _, tag := range rule.Tags {
		filter.Tag = append(filter.Tag, gofakes3.Tag{Key: tag.Name, Value: tag.Value})
	}
	m := lifecycleRule{
		ID: rule.ID, Status: "Enabled",
		Expiration: pointerTo(expiration{
			Days: pointerTo(rule.Days), Date: pointerTo(rule.Date), ExpiredObjectDeleteMarker: rule.RemovesMarkers,
		}),
		NoncurrentVersionExpiration: pointerTo(noncurrentExpiration{
			NoncurrentDays: rule.NoncurrentDays, NewerNoncurrentVersions: rule.KeepNoncurrent,
		}),
		AbortIncompleteMultipartUpload: pointerTo(uploadExpiration{rule.UploadDays}),
	}
	if rule.Disabled {
		m.Status = "Disabled"
	}
	switch {
	case rule.BarePrefix:
		m.Prefix = &rule.Prefix
	case filter.conditions() == 0:
		m.Filter = &lifecycleFilter{Prefix: &rule.Prefix}
	case filter.conditions() == 1:
		m.Filter = filter
	default:
		m.Filter = &lifecycleFilter{And: filter}
	}
	return m
}

func (r *request) getLifecycle() error {
	var message lifecycleConfiguration
	for _, rule := range r.objects.Lifecycle() {
		message.Rules = append(message.Rules, encodeLifecycleRule(rule))
	}
	if len(message.Rules) == 0 {
		return failf(codeNoLifecycle, "the bucket has no lifecycle rules")
	}
	r.setHeader("x-amz-transition-default-minimum-object-size", "all_storage_classes_128K") // Terraform waits for it.
	return r.replyXML("LifecycleConfiguration", message)
}

func (r *request) putLifecycle() error {
	var message lifecycleConfiguration
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	if len(message.Rules) == 0 {
		return failf(gofakes3.ErrMalformedXML, "a lifecycle configuration needs a rule")
	}
	var rules []engine.LifecycleRule
	for _, m := range message.Rules {
		rule, err := m.decode()
		if err != nil {
			return err
		}
		rules = append(rules, rule)
	}
	if err := r.objects.SetLifecycle(r.Context(), rules); err != nil {
		return err
	}
	return r.reply(http.StatusOK)
}

func (r *request) deleteLifecycle() error {
	if err := r.objects.SetLifecycle(r.Context(), nil); err != nil {
		return err
	}
	return r.reply(http.StatusNoContent)
}

func (r *request) setExpiry(o engine.Object, tags []engine.Pair) {
	if at, rule := r.objects.Expiry(o, tags); !at.IsZero() {
		r.setHeader("x-amz-expiration",
			fmt.Sprintf(`expiry-date="%s", rule-id="%s"`, at.Format(http.TimeFormat), url.PathEscape(rule)))
	}
}
