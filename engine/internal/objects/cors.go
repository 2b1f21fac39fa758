package objects

import (
	"slices"
	"strings"

	"github.com/coppicefs/coppice/engine/internal/record"
	"github.com/coppicefs/coppice/internal/errs"
)

const maxCORSRules = 100

// CORSRule says what the pages of some origins may do. An origin or a header may have one "*".
type CORSRule struct {
	ID                                        string
	Origins, Methods, Headers, ExposedHeaders []string
	MaxAgeSeconds                             int
}

// Allows reports whether the rule covers a request.
func (r CORSRule) Allows(origin, method string, headers []string) bool {
	isRefused := func(header string) bool { return !matchesAny(r.Headers, header) }
	return matchesAny(r.Origins, origin) && slices.Contains(r.Methods, method) &&
		!slices.ContainsFunc(headers, isRefused)
}

func matchesAny(patterns []string, text string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		before, after, isWild := strings.Cut(strings.ToLower(pattern), "*")
		rest, found := strings.CutPrefix(text, before)
		return found && (rest == "" && !isWild || isWild && strings.HasSuffix(rest, after))
	})
}

func (r CORSRule) check() error {
	isUnknown := func(method string) bool {
		return !slices.Contains([]string{"GET", "HEAD", "PUT", "POST", "DELETE"}, method)
	}
	hasTwoStars := func(pattern string) bool { return strings.Count(pattern, "*") > 1 }
	switch {
	case len(r.Origins) == 0 || len(r.Methods) == 0:
		return errs.New(errs.ErrInvalid, "a CORS rule needs an origin and a method")
	case slices.ContainsFunc(r.Methods, isUnknown):
		return errs.New(errs.ErrInvalid, "a CORS rule's methods must be GET, HEAD, PUT, POST or DELETE")
	case slices.ContainsFunc(slices.Concat(r.Origins, r.Headers), hasTwoStars):
		return errs.New(errs.ErrInvalid, "an origin or a header may have at most one *")
	case r.MaxAgeSeconds < 0 || r.MaxAgeSeconds > 1<<30:
		return errs.New(errs.ErrInvalid, "a CORS rule's age must be a number of seconds")
	}
	return nil
}

// CORSOf returns the rules in a disk's catalog entry.
func CORSOf(info *record.Entry) (rules []CORSRule) {
	for _, m := range info.GetCors() {
		rules = append(rules, CORSRule{
			ID: m.GetId(), Origins: m.GetOrigins(), Methods: m.GetMethods(), Headers: m.GetHeaders(),
			ExposedHeaders: m.GetExposedHeaders(), MaxAgeSeconds: int(m.GetMaxAgeSeconds()),
		})
	}
	return rules
}

// SetCORS replaces the rules in a disk's catalog entry.
func SetCORS(info *record.Entry, rules []CORSRule) error {
	if len(rules) > maxCORSRules {
		return errs.New(errs.ErrInvalid, "a disk may have at most %d CORS rules", maxCORSRules)
	}
	info.Cors = nil
	for _, r := range rules {
		if err := r.check(); err != nil {
			return err
		}
		info.Cors = append(info.Cors, &record.CorsRule{
			Id: r.ID, Origins: r.Origins, Methods: r.Methods, Headers: r.Headers, ExposedHeaders: r.ExposedHeaders,
			MaxAgeSeconds: int32(r.MaxAgeSeconds),
		})
	}
	return nil
}
