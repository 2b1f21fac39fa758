package egress

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/net/idna"

	"github.com/coppicefs/coppice/internal/socket"
)

const httpPort, httpsPort = 80, 443

// presets stand for several rules. A sandbox keeps the rules, so a later release never widens what it may reach.
var presets = map[string][]string{
	"pypi":      {"pypi.org", "files.pythonhosted.org"},
	"npm":       {"registry.npmjs.org", "registry.yarnpkg.com"},
	"go":        {"proxy.golang.org", "sum.golang.org"},
	"crates":    {"crates.io", "index.crates.io", "static.crates.io"},
	"maven":     {"repo.maven.apache.org", "repo1.maven.org"},
	"rubygems":  {"rubygems.org", "index.rubygems.org"},
	"debian":    {"deb.debian.org", "security.debian.org"},
	"ubuntu":    {"archive.ubuntu.com", "*.archive.ubuntu.com", "security.ubuntu.com"},
	"alpine":    {"dl-cdn.alpinelinux.org"},
	"github":    {"github.com", "api.github.com", "codeload.github.com", "*.githubusercontent.com"},
	"gitlab":    {"gitlab.com"},
	"bitbucket": {"bitbucket.org"},
	"codeberg":  {"codeberg.org"},
}

var presetGroups = map[string]string{
	"registries": "pypi npm go crates maven rubygems debian ubuntu alpine",
	"git":        "github gitlab bitbucket codeberg",
}

// Target is the destination of a connection. Its host is an address or a name, in canonical form.
type Target struct {
	Host string `json:"host"`
	Port uint16 `json:"port"`
}

func (t Target) String() string { return net.JoinHostPort(t.Host, strconv.Itoa(int(t.Port))) }

// ParseTarget takes HOST, HOST:PORT or a URL. The default port is that of HTTPS.
func ParseTarget(text string) (Target, error) {
	r, err := parseRule(strings.TrimSpace(text))
	if err == nil && strings.HasPrefix(r.Host, "*") {
		err = fmt.Errorf("%.300q is not one host", text)
	} else if r.Port == 0 {
		r.Port = httpsPort
	}
	return Target(r), err
}

// Rule allows a target. Its host may also be "*.DOMAIN" or "*", and with no port it allows 80 and 443.
type Rule Target

func (r Rule) String() string {
	if r.Port == 0 {
		return r.Host
	}
	return Target(r).String()
}

// Private reports whether the rule names an address that is otherwise refused.
func (r Rule) Private() bool {
	address, err := netip.ParseAddr(r.Host)
	return err == nil && !socket.IsPublic(address)
}

func (r Rule) matches(t Target) bool {
	suffix, wild := strings.CutPrefix(r.Host, "*")
	_, parseErr := netip.ParseAddr(t.Host)
	host := r.Host == t.Host || r.Host == "*" || wild && parseErr != nil && strings.HasSuffix(t.Host, suffix)
	return host && (r.Port == t.Port || r.Port == 0 && (t.Port == httpPort || t.Port == httpsPort))
}

var hostNames = idna.New(idna.MapForLookup(), idna.VerifyDNSLength(true), idna.StrictDomainName(false))

func parseRule(text string) (r Rule, err error) {
	bad := fmt.Errorf("%.300q is not a host: write it like example.com, *.example.com or example.com:8443", text)
	if address, err := netip.ParseAddr(text); err == nil && address.Is6() {
		text = "[" + text + "]"
	}
	if !strings.Contains(text, "://") {
		text = "//" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "" && u.Scheme != "http" && u.Scheme != "https" {
		return r, bad
	}
	if u.User != nil {
		return r, fmt.Errorf("the URL of %.300q has a user in it; give only the host", u.Host)
	}
	if strings.Trim(u.Path, "/")+u.RawQuery+u.Fragment != "" {
		return r, fmt.Errorf("a rule covers the whole of one host; leave out what follows %.300q", u.Host)
	}
	if u.Port() != "" {
		port, err := strconv.ParseUint(u.Port(), 10, 16)
		r.Port = uint16(port)
		if err != nil || port == 0 {
			return r, bad
		}
	}
	r.Host = strings.TrimSuffix(u.Hostname(), ".")
	if r.Host == "*" {
		return r, nil
	}
	if address, err := netip.ParseAddr(r.Host); err == nil {
		r.Host = address.Unmap().String()
		return r, nil
	}
	r.Host, err = hostNames.ToASCII(r.Host)
	if name := strings.TrimPrefix(r.Host, "*."); err != nil ||
		strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" {
		return r, bad
	}
	return r, nil
}

// Rules is an allowlist.
type Rules []Rule

// ParseRules parses rules and presets. One text may hold several, with commas or spaces between them.
func ParseRules(texts ...string) (rules Rules, err error) {
	for _, word := range strings.FieldsFunc(strings.Join(texts, ","), func(c rune) bool {
		return c == ',' || c == '\uFEFF' || unicode.IsSpace(c)
	}) {
		more, err := parseWord(word)
		if err != nil {
			return nil, err
		}
		rules = append(rules, more...)
	}
	return rules, nil
}

func parseWord(word string) (Rules, error) {
	if hosts, ok := presets[strings.ToLower(word)]; ok {
		return ParseRules(hosts...)
	}
	if group, ok := presetGroups[strings.ToLower(word)]; ok {
		return ParseRules(group)
	}
	if !strings.ContainsAny(word, ".:*") {
		names := slices.Concat(slices.Sorted(maps.Keys(presetGroups)), slices.Sorted(maps.Keys(presets)))
		return nil, fmt.Errorf("there is no preset %.300q; choose from %s, or give a host with a dot or a port",
			word, strings.Join(names, ", "))
	}
	r, err := parseRule(word)
	if err == nil && r.Port == 0 && !strings.ContainsAny(r.Host, ".:") && word != "*" {
		return nil, fmt.Errorf("%.300q is not a host with a dot or a port", word) // It would be read back as a preset.
	}
	return Rules{r}, err
}

// Strings returns the rules as text, sorted and without duplicates.
func (rules Rules) Strings() (texts []string) {
	for _, r := range rules {
		texts = append(texts, r.String())
	}
	slices.Sort(texts)
	return slices.Compact(texts)
}

// Covering returns a wildcard rule that allows what r does, if there is one.
func (rules Rules) Covering(r Rule) (Rule, bool) {
	i := slices.IndexFunc(rules, func(wider Rule) bool {
		return wider.matches(Target{r.Host, cmp.Or(r.Port, httpsPort)}) && wider.Host != r.Host
	})
	if i < 0 {
		return Rule{}, false
	}
	return rules[i], true
}

// refusal is the error for a request that the policy does not allow.
type refusal string

func (r refusal) Error() string { return string(r) }

// check refuses a target that no rule allows. It runs before the target's name is resolved.
func (rules Rules) check(t Target) error {
	if !slices.ContainsFunc(rules, func(r Rule) bool { return r.matches(t) }) {
		return refusal("no rule allows " + t.String())
	}
	return nil
}

// checkAddress refuses an address that a target resolved to, unless the address is public or a rule names it.
func (rules Rules) checkAddress(t Target, address netip.Addr) error {
	at := Target{address.Unmap().String(), t.Port}
	named := slices.ContainsFunc(rules, func(r Rule) bool { return r.Host == at.Host && r.matches(at) })
	if err := rules.check(t); err != nil || named || socket.IsPublic(address) {
		return err
	}
	return refusal(fmt.Sprintf("%s is not a public address, and no rule names it", at))
}
