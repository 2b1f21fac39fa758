package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/egress"
	"github.com/coppicefs/coppice/internal/server/sandbox/internal/record"
)

const maxRules, maxSecrets = 1000, 64

func (h service) GetEgress(ctx context.Context, r *coppicev1.GetEgressRequest) (*coppicev1.GetEgressResponse, error) {
	b, err := h.findReadable(ctx, r.GetName())
	if err != nil {
		return nil, err
	}
	now, err := b.describeEgress()
	return &coppicev1.GetEgressResponse{Egress: now}, err
}

// SetEgress revokes a rule as the engine does a token: it succeeds only once a take-over would not bring the rule back.
func (h service) SetEgress(ctx context.Context, r *coppicev1.SetEgressRequest) (*coppicev1.SetEgressResponse, error) {
	response, err := h.changeEgress(ctx, r)
	revoked := err == nil && (r.GetRevokeAll() || len(r.GetRevoke()) > 0)
	// A request to revoke a rule that has gone may be a retry of one that did not reach the bucket.
	if !revoked && !errors.Is(err, errNoRule) {
		return response, err
	}
	ctx, cancel := context.WithTimeout(ctx, engine.WithdrawalTimeout)
	defer cancel()
	if _, flushErr := h.records.Flush(ctx, &coppicev1.FlushRequest{Disk: recordsDisk}); flushErr != nil {
		h.opts.Log.Warn("a rule was revoked, but the revocation is not in the bucket yet",
			"sandbox", r.GetName(), "error", flushErr)
		if revoked {
			return nil, errUnconfirmed("the rule is revoked")
		}
		return nil, errUnconfirmed("there is no such rule")
	}
	return response, err
}

var errNoRule = errors.New("there is no rule")

func errUnconfirmed(outcome string) error {
	cause := fmt.Errorf("%s on this server, but the bucket does not have that yet, so a take-over would bring the "+
		`rule back. The server keeps trying; the change is safe once "coppice flush" succeeds`, outcome)
	err := connect.NewError(connect.CodeUnavailable, cause)
	err.Meta().Set(coppicev1.FinalHeader, "1") // Another node would say the same.
	return err
}

func (h service) changeEgress(
	ctx context.Context, r *coppicev1.SetEgressRequest,
) (*coppicev1.SetEgressResponse, error) {
	b, s, unlock, err := h.lockSandbox(ctx, r.GetName(), mayManage)
	if err != nil {
		return nil, err
	}
	defer unlock()
	policy, err := b.policy()
	if err != nil {
		return nil, err
	}
	next := proto.CloneOf(b.rec)
	secrets, err := changeSecrets(policy.Secrets, r)
	if err != nil {
		return nil, err
	}
	if err := changeRules(callerOf(ctx), next, r); err != nil {
		return nil, err
	}
	if err := b.saveSecrets(secrets); err != nil {
		return nil, err
	}
	if err := b.update(func(rec *record.Record) {
		rec.Allow, rec.Secrets = next.GetAllow(), withoutValues(secrets)
	}); err != nil {
		return nil, err
	}
	b.log.Info("egress changed", "allow", b.rec.GetAllow(), "secrets", len(secrets))
	policy, err = b.policy()
	if s != nil {
		s.proxy.SetPolicy(policy) // After an error the policy is empty, and allows nothing.
	}
	now, describeErr := b.describeEgress()
	return &coppicev1.SetEgressResponse{Egress: now}, cmp.Or(err, describeErr)
}

func changeRules(c caller, rec *record.Record, r *coppicev1.SetEgressRequest) error {
	add, addErr := egress.ParseRules(r.GetAllow()...)
	remove, removeErr := egress.ParseRules(r.GetRevoke()...)
	if err := cmp.Or(addErr, removeErr); err != nil {
		return invalid("%w", err)
	}
	for _, rule := range add {
		want, what := mayManage, "allowing a host"
		if rule.Private() {
			want, what = mayAdminister, fmt.Sprintf("allowing %s, which is not a public address,", rule)
		}
		if err := c.require(want, what); err != nil {
			return err
		}
	}
	gone := remove.Strings()
	staying := slices.DeleteFunc(slices.Clone(rec.GetAllow()), func(rule string) bool {
		return r.GetRevokeAll() || slices.Contains(gone, rule)
	})
	rest, _ := egress.ParseRules(staying...) // The record's rules were valid when they were stored.
	// Refuse a revocation with no effect, or the caller could think that it had shut a host out.
	for _, rule := range remove {
		if wider, covered := rest.Covering(rule); covered {
			return invalid("the rule %s would still allow %s; revoke that too", wider, rule)
		}
		if !slices.Contains(rec.GetAllow(), rule.String()) {
			return invalid("%w %s to revoke", errNoRule, rule)
		}
	}
	rec.Allow = staying
	rec.Allow = slices.Compact(slices.Sorted(slices.Values(append(rec.GetAllow(), add.Strings()...))))
	if len(rec.GetAllow()) > maxRules {
		return invalid("a sandbox may have at most %d rules", maxRules)
	}
	return nil
}

func changeSecrets(secrets []egress.Secret, r *coppicev1.SetEgressRequest) ([]egress.Secret, error) {
	for _, host := range r.GetRemoveSecrets() {
		target, err := egress.ParseTarget(host)
		had := len(secrets)
		secrets = slices.DeleteFunc(secrets, func(s egress.Secret) bool { return s.Target == target })
		if err != nil {
			return nil, invalid("%w", err)
		}
		if len(secrets) == had {
			return nil, invalid("there is no secret for %s", target)
		}
	}
	for _, given := range r.GetSecrets() {
		secret, err := egress.ParseSecret(given.GetHost(), given.GetHeader(), given.GetValue())
		if err != nil {
			return nil, invalid("%w", err)
		}
		secrets = append(slices.DeleteFunc(secrets, secret.SameSlot), secret)
		if len(secrets) > maxSecrets {
			return nil, invalid("a sandbox may have at most %d secrets", maxSecrets)
		}
	}
	return secrets, nil
}

func withoutValues(secrets []egress.Secret) (named []*record.Secret) {
	for _, s := range secrets {
		named = append(named, &record.Secret{Host: s.Target.String(), Header: s.Header, Version: s.Version})
	}
	return named
}

// policy returns the sandbox's rules and the secrets that its record names, with the values that this machine has.
func (b *box) policy() (p egress.Policy, err error) {
	held, err := b.loadSecrets()
	if err != nil {
		return p, err
	}
	for _, named := range b.rec.GetSecrets() {
		secret := egress.Secret{Header: named.GetHeader(), Version: named.GetVersion()}
		if secret.Target, err = egress.ParseTarget(named.GetHost()); err != nil {
			return p, err
		}
		if i := slices.IndexFunc(held, secret.SameSlot); i >= 0 && held[i].Version == secret.Version {
			secret = held[i]
		}
		p.Secrets = append(p.Secrets, secret)
	}
	p.Rules, err = egress.ParseRules(b.rec.GetAllow()...)
	return p, err
}

func (b *box) describeEgress() (*coppicev1.Egress, error) {
	policy, err := b.policy()
	now := &coppicev1.Egress{Allow: b.rec.GetAllow()}
	for _, s := range policy.Secrets {
		now.Secrets = append(now.Secrets, &coppicev1.Secret{
			Host: s.Target.String(), Header: s.Header, Missing: s.Value == "",
		})
	}
	if s := b.h.session(b.key); s != nil {
		for _, d := range s.proxy.Decisions() {
			now.Decisions = append(now.Decisions, &coppicev1.EgressDecision{
				Time:     timestamppb.New(d.Time),
				Target:   d.Target.String(),
				Allowed:  d.Allowed,
				Brokered: d.Brokered,
				Reason:   d.Reason,
			})
		}
	}
	return now, err
}

// secretsFile is the one place where secrets' values are stored. It is in no disk, so it never reaches a bucket.
type secretsFile struct {
	Version int             `json:"version"`
	Secrets []egress.Secret `json:"secrets"`
}

func (b *box) secretsPath() string { return filepath.Join(b.h.opts.Dir, "secrets", b.rec.GetId()) }

func (b *box) loadSecrets() ([]egress.Secret, error) {
	var file secretsFile
	text, err := os.ReadFile(b.secretsPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	if json.Unmarshal(text, &file) != nil || file.Version != recordVersion {
		return nil, refused("%s is damaged, or from a later release; remove it, and set the sandbox's secrets again",
			b.secretsPath())
	}
	return file.Secrets, nil
}

func (b *box) saveSecrets(secrets []egress.Secret) error {
	if len(secrets) == 0 {
		return os.RemoveAll(b.secretsPath())
	}
	text, err := json.Marshal(secretsFile{recordVersion, secrets})
	if err != nil {
		return err
	}
	return writePrivate(b.secretsPath(), text)
}
