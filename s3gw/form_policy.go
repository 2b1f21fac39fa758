package s3gw

import (
	"crypto/hmac"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/johannesboyne/gofakes3"
)

// A form's signature covers only its policy, which says what the other fields may be.

// formSignature is a SigV4 signature of a policy.
type formSignature struct{ id, scope, policy, value string }

func (s formSignature) accessKey() string { return s.id }

func (s formSignature) signedWith(secretKey string) bool {
	return hmac.Equal([]byte(s.value), hex.AppendEncode(nil, mac(signingKey(secretKey, s.scope), s.policy)))
}

func (f *form) credentials() (credentials, error) {
	policy, v4, v2 := f.fields["policy"], f.fields["x-amz-signature"], f.fields["signature"]
	id, scope, _ := strings.Cut(f.fields["x-amz-credential"], "/")
	switch {
	case policy+v4+v2 == "":
		return anonymous{}, nil
	case policy != "" && v4 != "" && f.fields["x-amz-algorithm"] == sigV4 &&
		strings.HasSuffix(scope, "/s3/aws4_request"):
		return formSignature{id, scope, policy, v4}, nil
	case policy != "" && v2 != "":
		return legacySignature{f.fields["awsaccesskeyid"], policy, v2}, nil
	}
	return nil, failf(gofakes3.ErrInvalidArgument, "a form needs a policy, and a signature of it with its credential")
}

// unsignedFields need no condition.
var unsignedFields = []string{"policy", "signature", "awsaccesskeyid", "x-amz-signature"}

// condition compares one field with a value, by "eq" or "starts-with".
type condition struct{ operator, field, value string }

type policy struct {
	expires          time.Time
	conditions       []condition
	minSize, maxSize int64
}

var errBadPolicy = failf(codeBadPolicy, "a policy must be JSON in base64, with an expiration and a list of conditions")

func parsePolicy(encoded string) (p policy, err error) {
	text, err := base64.StdEncoding.DecodeString(encoded)
	var document map[string]json.RawMessage // Unlike a struct's fields, its keys keep their case.
	var conditions []json.RawMessage
	if err != nil || json.Unmarshal(text, &document) != nil ||
		json.Unmarshal(document["expiration"], &p.expires) != nil ||
		json.Unmarshal(document["conditions"], &conditions) != nil || len(conditions) == 0 {
		return p, errBadPolicy
	}
	p.maxSize = math.MaxInt64
	for _, c := range conditions {
		if !p.add(c) {
			return p, failf(codeBadPolicy, "the policy's condition %.200s is not understood", string(c))
		}
	}
	return p, nil
}

// add reports whether it could read a condition, which is a map of exact values or a list of three.
func (p *policy) add(text json.RawMessage) bool {
	var exact map[string]string
	if json.Unmarshal(text, &exact) == nil {
		for field, value := range exact {
			p.conditions = append(p.conditions, condition{"eq", strings.ToLower(field), value})
		}
		return len(exact) > 0
	}
	var list []any
	decoder := json.NewDecoder(strings.NewReader(string(text)))
	decoder.UseNumber()
	if decoder.Decode(&list) != nil || len(list) != 3 {
		return false
	}
	operator, first, second := strings.ToLower(fmt.Sprint(list[0])), fmt.Sprint(list[1]), fmt.Sprint(list[2])
	if operator == "content-length-range" {
		least, errLeast := strconv.ParseInt(first, 10, 64)
		most, errMost := strconv.ParseInt(second, 10, 64)
		p.minSize, p.maxSize = max(p.minSize, least), min(p.maxSize, most)
		return errLeast == nil && errMost == nil && 0 <= least && least <= most
	}
	field, isField := strings.CutPrefix(strings.ToLower(first), "$")
	p.conditions = append(p.conditions, condition{operator, field, second})
	return isField && (operator == "eq" || operator == "starts-with")
}

func (c condition) holds(value string) bool {
	if c.operator == "eq" {
		return value == c.value
	}
	if c.field != "content-type" {
		return strings.HasPrefix(value, c.value)
	}
	fails := func(kind string) bool { return !strings.HasPrefix(strings.TrimSpace(kind), c.value) }
	return !slices.ContainsFunc(strings.Split(value, ","), fails) // A browser goes by the last type of a list.
}

// checkPolicy fails unless the policy allows every field. It returns the sizes that the file may have.
func (f *form) checkPolicy(bucket string) (minSize, maxSize int64, err error) {
	p, err := parsePolicy(f.fields["policy"])
	if err != nil {
		return 0, 0, err
	}
	if time.Now().After(p.expires) {
		return 0, 0, failf(codeAccessDenied, "the form's policy has expired")
	}
	f.fields["bucket"] = bucket
	for _, c := range p.conditions {
		if !c.holds(f.fields[c.field]) {
			return 0, 0, failf(codeAccessDenied, "the form's field %.80q does not meet its policy", c.field)
		}
	}
	for name := range f.fields {
		covered := slices.ContainsFunc(p.conditions, func(c condition) bool { return c.field == name })
		harmless := strings.HasPrefix(name, "x-ignore-") || strings.HasPrefix(name, checksumPrefix)
		if !covered && !harmless && !slices.Contains(unsignedFields, name) {
			return 0, 0, failf(codeAccessDenied, "the form's policy has no condition for the field %.80q", name)
		}
	}
	return p.minSize, p.maxSize, nil
}
