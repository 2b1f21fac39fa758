package main

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/e2bkey"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) token() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:     "token",
		Short:   "Manage the tokens that clients need over the network",
		Example: "  coppice token create --disk work --branches --ttl 1h\n  coppice token ls",
	}, a.tokenCreate(), a.tokenList(), a.tokenRevoke())
}

func (a *app) tokenCreate() *cobra.Command {
	request := &coppicev1.CreateTokenRequest{}
	var ttl duration
	var ref string
	cmd := &cobra.Command{
		Use:   "create",
		Short: "Make a token",
		Long: `Makes a token and prints it, once. It covers the whole tenant, or with --disk one disk and its
checkpoints, or one checkpoint. It does not cover a later disk that has the same name.`,
		Example: `  coppice token create --disk work --branches --ttl 1h
  coppice token create --disk work@reviewed --read-only --ttl 7d
  coppice token create --tenant acme
  coppice token create --admin`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("disk") { // An unset variable in a script must not mean every disk.
				request.Ref = &ref
				if refArg.check(ref) != nil {
					return usagef("--disk: %w", refArg.check(ref))
				}
			}
			if ttl.given {
				request.Ttl = durationpb.New(ttl.Duration)
			}
			response, err := a.client.CreateToken(cmd.Context(), request)
			if err != nil {
				return err
			}
			made := struct {
				token
				Token       string `json:"token"`
				S3AccessKey string `json:"s3_access_key"`
				S3SecretKey string `json:"s3_secret_key"`
				E2BAPIKey   string `json:"e2b_api_key"`
			}{
				tokenOf(response.GetToken()), response.GetSecret(), response.GetS3AccessKey(),
				response.GetS3SecretKey(), response.GetE2BApiKey(),
			}
			return a.print(made, func(p page) {
				fmt.Fprintf(os.Stderr, "Token %s covers %s, and %s. It is shown only now.\n",
					made.ID, made.summary(), made.expiry())
				fmt.Fprintf(os.Stderr, "For S3: AWS_ACCESS_KEY_ID=%s AWS_SECRET_ACCESS_KEY=%s\n",
					made.S3AccessKey, made.S3SecretKey)
				fmt.Fprintf(os.Stderr, "For E2B's SDKs: E2B_API_KEY=%s\n", made.E2BAPIKey)
				if made.S3AccessKey == made.ID {
					fmt.Fprintln(os.Stderr, "The cluster still writes the format of release 1, in which this S3 "+
						"secret key can be derived from an unencrypted bucket. "+
						"Replace the token once every node has been upgraded.")
				}
				p.row(made.Token)
			})
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&ref, "disk", "", "cover only this `REF`")
	flags.BoolVar(&request.Branches, "branches", false, "with --disk, also let it make branches and use them")
	flags.BoolVar(&request.ReadOnly, "read-only", false, "allow only reading")
	flags.BoolVar(&request.Admin, "admin", false, "cover every tenant and the server")
	flags.Var(&ttl, "ttl", "how long it lasts; the default is for ever")
	return a.takes(cmd)
}

func (t token) summary() string {
	text := "tenant " + t.Tenant
	switch {
	case t.Admin:
		text = "everything"
	case t.Limited:
		text = cmp.Or(t.Ref, "something deleted")
	}
	if t.Branches {
		text += " and its own branches"
	} else if t.ReadOnly {
		text += ", read-only"
	}
	return text
}

func (t token) expiry() string {
	if t.Expires == nil {
		return "never expires"
	}
	return fmt.Sprintf("expires at %s (%s)", t.Expires.Local().Format(time.DateTime), humanize.Time(*t.Expires))
}

func (a *app) tokenList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:     "ls",
		Aliases: []string{"list"},
		Short:   "List a tenant's tokens",
		Example: "  coppice token ls --tenant acme",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListTokens(cmd.Context(), &coppicev1.ListTokensRequest{})
			if err != nil {
				return err
			}
			list := result.List(response.GetTokens(), tokenOf)
			return a.print(map[string]any{"tokens": list}, func(p page) {
				p.row("ID", "COVERS", "CREATED", "EXPIRES")
				for _, t := range list {
					expires := "never"
					if t.Expires != nil {
						expires = t.Expires.Local().Format(time.DateTime)
					}
					p.row(t.ID, t.summary(), t.Created.Local().Format(time.DateTime), expires)
				}
			})
		},
	})
}

func (a *app) tokenRevoke() *cobra.Command {
	return a.takes(&cobra.Command{
		Use:   "revoke ID",
		Short: "Revoke a token, and close its connections",
		Long: `Revokes a token and closes its connections. The tokens that it made are revoked too, unless it is an
administrator's. ID can also be the token itself, its S3 access key or its E2B API key.

It succeeds once the bucket has the revocation, so that no take-over brings the token back. If the
bucket does not have it within 15 seconds, it fails and says so. The token still stops working on
this server, and the revocation is safe once "coppice flush" succeeds.`,
		Example: "  coppice token revoke k3v5n2qa7wm4xzte",
		RunE: func(cmd *cobra.Command, args []string) error {
			_, err := a.client.RevokeToken(cmd.Context(), &coppicev1.RevokeTokenRequest{Id: e2bkey.Token(args[0])})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"revoked": true}, func(p page) { p.linef("Revoked.") })
		},
	}, arg{check: func(string) error { return nil }})
}
