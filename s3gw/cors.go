package s3gw

import (
	"net/http"
	"slices"
	"strings"

	"github.com/johannesboyne/gofakes3"

	"github.com/coppicefs/coppice/engine"
)

// A browser's preflight is not signed, so it does not say whose bucket it asks about. Every preflight is therefore
// allowed, and a disk's rules are applied to the request that follows. A disk with no rules allows any origin: a page
// gains nothing by that, since it needs a signature as well.

const (
	allowOrigin      = "Access-Control-Allow-Origin"
	allowCredentials = "Access-Control-Allow-Credentials"
	exposeHeaders    = "Access-Control-Expose-Headers"
)

func (r *request) preflight() error {
	origin, method := r.Header.Get("Origin"), r.Header.Get("Access-Control-Request-Method")
	if origin == "" || method == "" {
		return failf(codeInvalidRequest, "a preflight needs the headers Origin and Access-Control-Request-Method")
	}
	r.setHeader(allowOrigin, origin)
	r.setHeader(allowCredentials, "true")
	r.setHeader("Access-Control-Allow-Methods", method)
	r.setHeader("Access-Control-Allow-Headers", r.Header.Get("Access-Control-Request-Headers"))
	r.setHeader("Access-Control-Max-Age", "3600")
	r.setHeader("Vary", "Origin, Access-Control-Request-Method, Access-Control-Request-Headers")
	return r.reply(http.StatusOK)
}

// allowAnyOrigin comes before the request is authenticated, so that a page can read a refusal too.
func (r *request) allowAnyOrigin() {
	r.setHeader("Vary", "Origin")
	if r.Header.Get("Origin") == "" {
		return
	}
	r.setHeader(allowOrigin, "*")
	r.setHeader(exposeHeaders, "*")
	for name := range r.Header { // Later, a presigned URL's parameters and a form's fields become headers too.
		if name == "Authorization" || name == "Content-Md5" || strings.HasPrefix(name, "X-Amz-") {
			r.preflighted = append(r.preflighted, name)
		}
	}
}

// applyCORS hides the answer from an origin that the disk's rules do not allow. It refuses what a browser would not
// have sent after a preflight had failed.
func (r *request) applyCORS() error {
	origin := r.Header.Get("Origin")
	if origin == "" {
		return nil
	}
	rules := r.objects.CORS()
	if len(rules) == 0 {
		return nil
	}
	r.w.Header().Del(allowOrigin)
	r.w.Header().Del(exposeHeaders)
	i := slices.IndexFunc(rules, func(rule engine.CORSRule) bool {
		return rule.Allows(origin, r.Method, r.preflighted)
	})
	if i >= 0 {
		r.setHeader(allowOrigin, origin)
		r.setHeader(allowCredentials, "true")
		r.setHeader("Access-Control-Allow-Methods", strings.Join(rules[i].Methods, ", "))
		r.setHeader(exposeHeaders, strings.Join(rules[i].ExposedHeaders, ", "))
		return nil
	}
	if len(r.preflighted) > 0 || r.Method == http.MethodPut || r.Method == http.MethodDelete {
		return failf(codeOriginRefused, "the bucket's CORS rules do not allow this request from %.200s", origin)
	}
	return nil
}

type corsConfiguration struct {
	Rules   []corsRule      `xml:"CORSRule"`
	Unknown *unknownElement `xml:",any"`
}

type corsRule struct {
	ID             string          `xml:",omitempty"`
	Origins        []string        `xml:"AllowedOrigin"`
	Methods        []string        `xml:"AllowedMethod"`
	Headers        []string        `xml:"AllowedHeader"`
	ExposedHeaders []string        `xml:"ExposeHeader"`
	MaxAgeSeconds  int             `xml:",omitempty"`
	Unknown        *unknownElement `xml:",any"`
}

func (r *request) getCORS() error {
	var message corsConfiguration
	for _, rule := range r.objects.CORS() {
		message.Rules = append(message.Rules, corsRule{
			ID: rule.ID, Origins: rule.Origins, Methods: rule.Methods, Headers: rule.Headers,
			ExposedHeaders: rule.ExposedHeaders, MaxAgeSeconds: rule.MaxAgeSeconds,
		})
	}
	if len(message.Rules) == 0 {
		return failf(codeNoCORS, "the bucket has no CORS rules, and so allows any origin")
	}
	return r.replyXML("CORSConfiguration", message)
}

func (r *request) putCORS() error {
	var message corsConfiguration
	if err := r.readXML(&message, maxSetting, false); err != nil {
		return err
	}
	if len(message.Rules) == 0 {
		return failf(gofakes3.ErrMalformedXML, "a CORS configuration needs a rule")
	}
	var rules []engine.CORSRule
	for _, rule := range message.Rules {
		rules = append(rules, engine.CORSRule{
			ID: rule.ID, Origins: rule.Origins, Methods: rule.Methods, Headers: rule.Headers,
			ExposedHeaders: rule.ExposedHeaders, MaxAgeSeconds: rule.MaxAgeSeconds,
		})
	}
	if err := r.objects.SetCORS(r.Context(), rules); err != nil {
		return err
	}
	return r.reply(http.StatusOK)
}

func (r *request) deleteCORS() error {
	if err := r.objects.SetCORS(r.Context(), nil); err != nil {
		return err
	}
	return r.reply(http.StatusNoContent)
}
