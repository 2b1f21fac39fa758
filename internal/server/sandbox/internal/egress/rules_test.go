package egress

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestRulesReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		" Example.COM. ":          "example.com",
		"https://example.com/":    "example.com",
		"http://example.com:8080": "example.com:8080",
		"*.Example.com":           "*.example.com",
		"*":                       "*",
		"*:22":                    "*:22",
		"bücher.example":          "xn--bcher-kva.example",
		"my_host:80":              "my_host:80",
		"b.org,a.org\r\n a.org,":  "a.org b.org",
		"PyPI":                    "files.pythonhosted.org pypi.org",
		"":                        "",
		"2001:DB8:0::1":           "2001:db8::1",
		"[2001:db8::1]:8443":      "[2001:db8::1]:8443",
		"::ffff:10.0.0.1":         "10.0.0.1",
	} {
		got := must(ParseRules(text)).Strings()
		require.Equal(t, want, strings.Join(got, " "), text)
		require.Equal(t, got, must(ParseRules(got...)).Strings(), "it is stored so")
	}
	require.Subset(t, must(ParseRules("registries", "git")).Strings(), []string{
		"pypi.org", "registry.npmjs.org", "github.com", "gitlab.com",
	})
	for text, why := range map[string]string{
		"pipy":                     "no preset",
		"github.com/me/repo":       "the whole of one host",
		"10.0.0.0/8":               "the whole of one host",
		"https://me:hunter2@a.org": "has a user",
		"a.org:0":                  "not a host",
		"a.org:65536":              "not a host",
		"a..org":                   "not a host",
		"*a.org":                   "not a host",
		"a.*.org":                  "not a host",
		"ftp://a.org":              "not a host",
		":80":                      "not a host",
		".":                        "not a host",
		"*.":                       "not a host",
		".a.org":                   "not a host",
		"localhost.":               "not a host",
	} {
		_, err := ParseRules(text)
		require.ErrorContains(t, err, why, text)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

// This test only evaluates rules, and opens no connection.
func TestTheDecisionOnATargetAndOneOfItsAddresses(t *testing.T) {
	const public = "93.184.215.14"
	allows := func(rules, target, address string) bool {
		return must(ParseRules(rules)).checkAddress(must(ParseTarget(target)), netip.MustParseAddr(address)) == nil
	}
	for _, c := range []struct {
		rules, target string
		want          bool
	}{
		{"", "a.org", false}, {"a.org", "A.org.:443", true}, {"a.org", "a.org:80", true}, {"a.org", "a.org:22", false},
		{"a.org:22", "a.org:22", true}, {"a.org:22", "a.org", false}, {"a.org", "b.a.org", false},
		{"a.org", "a.org.b.org", false},
		{"*.a.org", "c.b.a.org", true}, {"*.a.org", "a.org", false}, {"*.a.org", "ba.org", false},
		{"*.14", public, false},
		{"a.org", public, false}, {public, "a.org", false}, {public, public, true}, {"*", public, true},
		{"*", "a.org:25", false},
	} {
		require.Equal(t, c.want, allows(c.rules, c.target, public), "%+v", c)
	}
	require.True(t, allows("a.org", "a.org", "2606:4700::1"))
	for _, address := range strings.Fields(
		`127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
		168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255
		:: ::1 ::ffff:127.0.0.1 ::10.0.0.1 fe80::1 fd00:ec2::254 fec0::1 ff02::1
		64:ff9b::a00:1 2002:a00:1:: 2001::1`) {
		require.False(t, allows("* a.org", "a.org", address), address)
		require.False(t, allows("*", address, address), address)
		require.False(t, allows("a.org", "a.org", strings.Replace(address, "fe80::1", "fe80::1%eth0", 1)), address)
		require.True(t, allows(address, address, address), address)
		require.True(t, allows("a.org "+address, "a.org", address), address)
		require.False(t, allows("a.org:22 "+address, "a.org:22", address), "%s is named for other ports", address)
		require.True(t, must(ParseRules(address))[0].Private(), address)
	}
}
