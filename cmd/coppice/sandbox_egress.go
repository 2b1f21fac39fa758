package main

import (
	"io"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"google.golang.org/protobuf/proto"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) sandboxEgress() *cobra.Command {
	request := &coppicev1.SetEgressRequest{}
	var secretHosts []string
	cmd := &cobra.Command{
		Use:   "egress NAME",
		Short: "Show or change the hosts that a sandbox may reach, and its secrets",
		Long: `Shows a sandbox's rules, its secrets' names and the proxy's last decisions, after making any change.
A change takes effect at once, and closes the connections that it no longer allows.

A rule is HOST, *.DOMAIN, * or an IP address. It allows ports 80 and 443, unless it ends in :PORT.
An address that is not public is refused, unless an administrator's rule names it.

The presets are pypi, npm, go, crates, maven, rubygems, debian, ubuntu and alpine, or 'registries' for
all of those; and github, gitlab, bitbucket and codeberg, or 'git' for all of those.

--secret reads "Header: value" lines from stdin. The proxy adds them to HTTPS requests for that
host, which a rule must allow, and the guest never sees them. To rotate a secret, set it again.`,
		Example: `  coppice sandbox egress box --allow pypi,github --allow '*.example.com'
  echo "Authorization: Bearer $TOKEN" | coppice sandbox egress box --secret api.github.com
  coppice sandbox egress box --revoke-all`,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if request.Secrets, err = readSecrets(secretHosts); err != nil {
				return err
			}
			var response interface{ GetEgress() *coppicev1.Egress }
			if proto.Size(request) == 0 {
				response, err = a.client.GetEgress(cmd.Context(), &coppicev1.GetEgressRequest{Name: args[0]})
			} else {
				request.Name = args[0]
				response, err = a.client.SetEgress(cmd.Context(), request)
			}
			if err != nil {
				return err
			}
			return a.printEgress(result.EgressOf(response.GetEgress()))
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringArrayVar(&request.Allow, "allow", nil, "add a `rule` or a preset; may be repeated")
	flags.StringArrayVar(&request.Revoke, "revoke", nil, "remove a `rule` or a preset; may be repeated")
	flags.BoolVar(&request.RevokeAll, "revoke-all", false, "first remove every rule")
	flags.StringArrayVar(&secretHosts, "secret", nil,
		"add the headers on stdin to requests for this `host`; may be repeated")
	flags.StringArrayVar(&request.RemoveSecrets, "remove-secret", nil,
		"remove the secrets of this `host`; may be repeated")
	return a.takes(cmd, sandboxArg)
}

// readSecrets reads secret headers from stdin. They are never taken from the command line, which other users can see.
func readSecrets(hosts []string) (secrets []*coppicev1.Secret, err error) {
	const maxInput = 1 << 20
	var text []byte
	fd := int(os.Stdin.Fd())
	if len(hosts) == 0 {
		return nil, nil
	}
	if term.IsTerminal(fd) {
		_, _ = io.WriteString(os.Stderr, "Type the header, as in 'Authorization: Bearer TOKEN'. It is not shown.\n")
		text, err = term.ReadPassword(fd)
	} else {
		text, err = io.ReadAll(
			transform.NewReader(io.LimitReader(os.Stdin, maxInput), unicode.BOMOverride(transform.Nop)))
	}
	if err != nil {
		return nil, err
	}
	errNoHeader := usagef("--secret reads lines like 'Authorization: Bearer TOKEN' from stdin")
	for _, line := range strings.FieldsFunc(string(text), func(c rune) bool { return c == '\n' || c == '\r' }) {
		header, value, found := strings.Cut(line, ":")
		if strings.TrimSpace(line) == "" {
			continue
		}
		if !found || !utf8.ValidString(line) {
			return nil, errNoHeader
		}
		for _, host := range hosts {
			secrets = append(secrets, &coppicev1.Secret{Host: host, Header: header, Value: value})
		}
	}
	if secrets == nil {
		return nil, errNoHeader
	}
	return secrets, nil
}

func (a *app) printEgress(e result.Egress) error {
	return a.print(e, func(p page) {
		if len(e.Allow) == 0 {
			p.row("Allowed:", "nothing")
		}
		for _, rule := range e.Allow {
			p.row("Allowed:", rule)
		}
		for _, s := range e.Secrets {
			p.row("Secret:", s.Header+" for "+s.Host+either(s.Missing, ", which this machine lacks; set it again", ""))
		}
		if len(e.Decisions) > 0 {
			p.row()
			p.row("TIME", "TARGET", "DECISION", "NOTE")
		}
		for _, d := range e.Decisions {
			decision := either(d.Allowed, "allowed", "refused") + either(d.Brokered, ", with its secret", "")
			p.row(d.Time.Local().Format(time.DateTime), d.Target, decision, orDash(d.Reason))
		}
	})
}
