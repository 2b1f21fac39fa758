// Package bucketspec reads and compares the URLs that package bucketurl opens, and names the objects that test a
// bucket.
package bucketspec

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
)

// options lists what each scheme takes after the question mark.
var options = map[string][]string{
	"file":   nil,
	"s3":     {"region", "endpoint", "kms_key", "addressing", "anonymous", "requester_pays"},
	"r2":     {"account", "endpoint"},
	"gs":     {"endpoint", "kms_key", "anonymous", "requester_pays", "project"},
	"azblob": {"endpoint", "kms_key", "anonymous", "account"},
}

// choices lists the values of the options that have only a few.
var choices = map[string][]string{
	"addressing": {"virtual", "path"}, "anonymous": {"true", "false"}, "requester_pays": {"true", "false"},
}

var (
	errMalformed = errors.New(
		"a bucket's URL is file:///path, or s3://, r2://, gs:// or azblob:// and then bucket/prefix")
	errSecret = errors.New("a bucket's URL must not hold credentials; put them in the provider's environment variables")
	plainName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)
)

// Name returns a valid URL without its options, to stand for the bucket in messages.
func Name(text string) string {
	name, _, _ := strings.Cut(strings.TrimSpace(text), "?")
	return name
}

// Folder returns the path in a valid file:// URL.
func Folder(text string) (string, bool) {
	u, _, err := Parse(text)
	if err != nil || u.Scheme != "file" {
		return "", false
	}
	return u.Path, true
}

// Check returns what is wrong with a URL's form.
func Check(text string) error {
	_, _, err := Parse(text)
	return err
}

// Overlap reports whether two valid URLs have any key in common, as far as their text can tell.
func Overlap(a, b string) bool {
	location := func(text string) string {
		u, query, err := Parse(text)
		if err != nil {
			return ""
		}
		store := strings.TrimSuffix(query.Get("endpoint"), "/") + " " + query.Get("account")
		return strings.TrimSuffix(fmt.Sprintf("%s %s %s%s", u.Scheme, store, u.Host, path.Clean("/"+u.Path)), "/") + "/"
	}
	a, b = location(a), location(b)
	return a != "" && b != "" && (strings.HasPrefix(a, b) || strings.HasPrefix(b, a))
}

// Same reports whether two valid URLs differ only in how they are spelt.
func Same(a, b string) bool {
	plain := func(text string) string {
		u, query, err := Parse(text)
		if err != nil {
			return text
		}
		return fmt.Sprintf("%s://%s/%s?%s", u.Scheme, u.Host, url.PathEscape(strings.Trim(u.Path, "/")), query.Encode())
	}
	return plain(a) == plain(b)
}

// IsPublic reports whether a valid URL leads only to a provider's own servers, and not to an endpoint or a folder.
func IsPublic(text string) bool {
	u, query, err := Parse(text)
	return err == nil && u.Scheme != "file" && !query.Has("endpoint")
}

// IsAnonymous reports whether a valid URL asks for requests with no credentials, which can only read.
func IsAnonymous(text string) bool {
	_, query, err := Parse(text)
	return err == nil && query.Get("anonymous") == "true"
}

// Parent splits a valid URL into that of the folder above it, and its last name. The name is empty for a whole bucket.
func Parent(text string) (parent, name string) {
	u, _, err := Parse(text)
	if err != nil {
		return text, ""
	}
	u.Path, name = path.Split(strings.TrimRight(u.Path, "/"))
	return u.String(), name
}

// Parse checks a bucket's URL, and returns it with its options.
func Parse(text string) (*url.URL, url.Values, error) {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil {
		return nil, nil, errMalformed
	}
	allowed, known := options[u.Scheme]
	query, err := url.ParseQuery(u.RawQuery)
	switch {
	case u.User != nil:
		return nil, nil, errSecret
	case !known || err != nil || u.Fragment != "":
		return nil, nil, errMalformed
	case u.Scheme == "file" && (u.Host != "" || u.Path == ""), u.Scheme != "file" && !plainName.MatchString(u.Host):
		return nil, nil, errMalformed
	}
	for name := range query {
		if !slices.Contains(allowed, name) {
			return nil, nil, fmt.Errorf("%s:// has no option %.40q; it takes %s",
				u.Scheme, name, cmp.Or(strings.Join(allowed, ", "), "none"))
		}
		if values := choices[name]; values != nil {
			query.Set(name, strings.ToLower(query.Get(name)))
			if !slices.Contains(values, query.Get(name)) {
				return nil, nil, fmt.Errorf("the option %s must be %s", name, strings.Join(values, " or "))
			}
		}
	}
	if query.Get("anonymous") == "true" && query.Get("requester_pays") == "true" {
		return nil, nil, errors.New("a requester who pays cannot be anonymous; give only one of those options")
	}
	if query.Has("account") && !plainName.MatchString(query.Get("account")) {
		return nil, nil, errors.New("the option account must be an account's name or id")
	}
	if u.Scheme == "r2" && query.Get("endpoint") == "" && !plainName.MatchString(query.Get("account")) {
		return nil, nil, errors.New("an r2:// URL needs ?account=ID")
	}
	return u, query, checkEndpoint(query.Get("endpoint"))
}

func checkEndpoint(text string) error {
	u, err := url.Parse(text)
	switch {
	case text == "":
		return nil
	case err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https":
		return errors.New("an endpoint is a URL that starts with https:// or http://")
	case u.User != nil || u.RawQuery != "":
		return errSecret
	}
	return nil
}
