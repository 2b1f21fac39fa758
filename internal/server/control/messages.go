package control

import (
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/engine"
)

func diskMessage(d engine.Disk) *coppicev1.Disk {
	return &coppicev1.Disk{
		Name:        d.Name,
		Kind:        string(d.Kind),
		Created:     timestamppb.New(d.Created),
		Size:        d.Size,
		Used:        d.Used,
		Inodes:      d.Inodes,
		Origin:      d.Origin.String(),
		Checkpoints: int32(d.Checkpoints),
		LastGood:    d.LastGood,
		Holders:     d.Holders,
		InBucket:    d.InBucket,
		Sessions:    messages(d.Sessions, sessionMessage),
		Link:        linkMessage(d.Link),
		Labels:      d.Labels,
		Expires:     optionalTime(d.Expires),
		Schedule:    scheduleMessage(d.Schedule),
		Parent:      d.Parent.String(),
		Edited:      d.Edited,
	}
}

func scheduleMessage(s engine.Schedule) *coppicev1.Schedule {
	if s.Every == 0 {
		return nil
	}
	return &coppicev1.Schedule{Every: durationpb.New(s.Every), Keep: int32(s.Keep), KeepFor: durationpb.New(s.KeepFor)}
}

func linkMessage(l *engine.Link) *coppicev1.Link {
	if l == nil {
		return nil
	}
	return &coppicev1.Link{
		Url:      l.URL,
		Refresh:  durationpb.New(l.Refresh),
		ReadOnly: l.ReadOnly,
		Private:  l.Private,
		WasEmpty: l.WasEmpty,
		Owner:    &coppicev1.Owner{Uid: l.UID, Gid: l.GID},
		Pending:  l.Pending,
		Fault:    faultText(l.Fault),
		Conflicts: messages(l.Conflicts, func(c engine.Conflict) *coppicev1.Conflict {
			return &coppicev1.Conflict{Path: []byte(c.Key), KeptAs: []byte(c.KeptAs), Time: timestamppb.New(c.Time)}
		}),
		Skipped: messages(l.Skipped, func(s engine.SkippedKey) *coppicev1.SkippedKey {
			return &coppicev1.SkippedKey{Key: []byte(s.Key), Why: strings.ToValidUTF8(s.Why, "?")}
		}),
	}
}

func sessionMessage(s engine.Session) *coppicev1.Session {
	m := &coppicev1.Session{
		Holder: strings.ToValidUTF8(s.Holder, "?"), ReadOnly: s.ReadOnly, Exclusive: s.Exclusive,
		Locks: messages(s.Locks, lockMessage), LockCount: int32(s.LockCount), Delegated: s.Delegated,
	}
	if s.Remote {
		m.Silent = durationpb.New(s.Silent)
	}
	return m
}

func lockMessage(l engine.HeldLock) *coppicev1.Lock {
	m := &coppicev1.Lock{
		Path:      []byte(l.Path),
		Inode:     uint64(l.Ino),
		Exclusive: l.Mode == engine.LockExclusive,
		Flock:     l.Flock,
		Start:     l.First,
		Pid:       l.PID,
	}
	if l.Last != engine.LockToEnd {
		m.Length = l.Last - l.First + 1
	}
	return m
}

func checkpointMessage(c engine.Checkpoint) *coppicev1.Checkpoint {
	return &coppicev1.Checkpoint{
		Disk:      c.Ref.Disk,
		Name:      c.Ref.Checkpoint,
		Created:   timestamppb.New(c.Created),
		Message:   c.Message,
		Good:      c.Good,
		Automatic: c.Automatic,
		Parent:    c.Parent.String(),
		Used:      c.Used,
		InBucket:  c.InBucket,
		Image:     c.Image,
		Linked:    c.Linked,
		Labels:    c.Labels,
		Expires:   optionalTime(c.Expires),
	}
}

func statusMessage(s engine.Status) *coppicev1.GetStatusResponse {
	if s.HostOnly {
		s.Flushed = time.Time{} // Without a bucket, the time of the last flush means nothing.
	}
	return &coppicev1.GetStatusResponse{
		Disks:         int32(s.Disks),
		Checkpoints:   int32(s.Checkpoints),
		Bucket:        strings.ToValidUTF8(s.Bucket, "?"),
		Encrypted:     s.Encrypted,
		ReadOnly:      s.ReadOnly,
		Flushed:       optionalTime(s.Flushed),
		LogicalBytes:  s.LogicalBytes,
		LiveBytes:     s.LiveBytes,
		Counting:      s.Counting,
		DeadBytes:     s.DeadBytes,
		StoredBytes:   s.StoredBytes,
		GarbageBytes:  s.GarbageBytes,
		LocalBytes:    s.LocalBytes,
		JournalLimit:  s.JournalLimit,
		CacheBytes:    s.CacheBytes,
		CacheLimit:    s.CacheLimit,
		HostFreeBytes: s.HostFreeBytes,
		Quota:         s.Quota,
		Used:          s.Used,
		Fault:         faultText(s.Fault),
		HostOnly:      s.HostOnly,
		Warning:       s.Warning,
	}
}

func faultText(err error) string {
	if err == nil {
		return ""
	}
	return strings.ToValidUTF8(err.Error(), "?")
}

func damageMessage(d engine.Damage) *coppicev1.Damage {
	return &coppicev1.Damage{
		Tenant:  d.Tenant,
		Ref:     d.Ref.String(),
		Path:    []byte(d.Path),
		Offset:  d.Offset,
		Length:  d.Length,
		Problem: d.Problem,
	}
}

// TenantMessage describes a tenant as the API does.
func TenantMessage(t engine.Tenant) *coppicev1.Tenant {
	return &coppicev1.Tenant{
		Name:                 t.Name,
		Disks:                int32(t.Disks),
		MaxDisks:             uint32(t.MaxDisks),
		Quota:                t.Quota,
		Used:                 t.Used,
		Bucket:               t.Bucket.URL,
		CredentialsFile:      t.Bucket.CredentialsFile,
		KeyFile:              t.Bucket.KeyFile,
		Fault:                faultText(t.Fault),
		LinkCredentialsFile:  t.LinkCredentialsFile,
		ServerBucketFallback: t.ServerBucketFallback,
		Waiting:              t.Waiting,
		Regions:              t.Regions,
	}
}

func tokenMessage(t engine.Token) *coppicev1.Token {
	return &coppicev1.Token{
		Id:       t.ID,
		Tenant:   t.Tenant,
		Limited:  t.Limited,
		Ref:      t.Ref.String(),
		Branches: t.Branches,
		ReadOnly: t.ReadOnly,
		Admin:    t.Admin,
		Created:  timestamppb.New(t.Created),
		Expires:  optionalTime(t.Expires),
	}
}

func optionalTime(t time.Time) *timestamppb.Timestamp {
	if t.IsZero() {
		return nil
	}
	return timestamppb.New(t)
}

func messages[T, M any](values []T, convert func(T) M) []M {
	converted := make([]M, len(values))
	for i, v := range values {
		converted[i] = convert(v)
	}
	return converted
}
