package main

import (
	"time"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

// These are what --json prints, besides those of package result.

type mount struct {
	Tenant     string `json:"tenant"`
	Ref        string `json:"ref"`
	Dir        string `json:"dir"`
	ReadOnly   bool   `json:"read_only"`
	Exclusive  bool   `json:"exclusive"`
	Privileged bool   `json:"privileged"`
	Error      string `json:"error"`
}

func mountOf(m *coppicev1.Mount) mount {
	return mount{m.GetTenant(), m.GetRef(), m.GetDir(), m.GetReadOnly(), m.GetExclusive(), m.GetPrivileged(), m.GetError()}
}

type serverStatus struct {
	Version     string  `json:"version"`
	PID         int32   `json:"pid"`
	DataDir     string  `json:"data_dir"`
	NBDSocket   string  `json:"nbd_socket"`
	Disks       int32   `json:"disks"`
	Checkpoints int32   `json:"checkpoints"`
	Mounts      []mount `json:"mounts"`
	Fault       string  `json:"fault"`

	Bucket    string     `json:"bucket"`
	HostOnly  bool       `json:"host_only"`
	Encrypted bool       `json:"encrypted"`
	ReadOnly  bool       `json:"read_only"`
	Flushed   *time.Time `json:"flushed"`

	LogicalBytes  int64 `json:"logical_bytes"`
	LiveBytes     int64 `json:"live_bytes"`
	Counting      bool  `json:"counting"`
	DeadBytes     int64 `json:"dead_bytes"`
	StoredBytes   int64 `json:"stored_bytes"`
	GarbageBytes  int64 `json:"garbage_bytes"`
	LocalBytes    int64 `json:"local_bytes"`
	JournalLimit  int64 `json:"journal_limit"`
	CacheBytes    int64 `json:"cache_bytes"`
	CacheLimit    int64 `json:"cache_limit"`
	HostFreeBytes int64 `json:"host_free_bytes"`

	Tenant         string `json:"tenant"`
	Admin          bool   `json:"admin"`
	ControlAddress string `json:"control_address"`
	NBDAddress     string `json:"nbd_address"`
	S3Address      string `json:"s3_address"`
	Quota          int64  `json:"quota"`
	Used           int64  `json:"used"`
}

func statusOf(s *coppicev1.GetStatusResponse) serverStatus {
	return serverStatus{
		s.GetVersion(), s.GetPid(), s.GetDataDir(), s.GetNbdSocket(), s.GetDisks(), s.GetCheckpoints(),
		result.List(s.GetMounts(), mountOf), s.GetFault(), s.GetBucket(), s.GetHostOnly(), s.GetEncrypted(), s.GetReadOnly(), result.OptionalTime(s.GetFlushed()),
		s.GetLogicalBytes(), s.GetLiveBytes(), s.GetCounting(), s.GetDeadBytes(), s.GetStoredBytes(), s.GetGarbageBytes(),
		s.GetLocalBytes(), s.GetJournalLimit(), s.GetCacheBytes(), s.GetCacheLimit(), s.GetHostFreeBytes(),
		s.GetTenant(), s.GetAdmin(), s.GetControlAddress(), s.GetNbdAddress(), s.GetS3Address(), s.GetQuota(), s.GetUsed(),
	}
}

type collected struct {
	RewrittenBytes int64 `json:"rewritten_bytes"`
	DeletedBytes   int64 `json:"deleted_bytes"`
	WaitingBytes   int64 `json:"waiting_bytes"`
}

type report struct {
	OK          bool     `json:"ok"`
	Disks       int32    `json:"disks"`
	Checkpoints int32    `json:"checkpoints"`
	Bytes       int64    `json:"bytes"`
	Damage      []damage `json:"damage"`
}

type damage struct {
	Tenant  string `json:"tenant"`
	Ref     string `json:"ref"`
	Path    string `json:"path"`
	Offset  int64  `json:"offset"`
	Length  int64  `json:"length"`
	Problem string `json:"problem"`
}

func reportOf(r *coppicev1.CheckResponse_Report) report {
	found := result.List(r.GetDamage(), func(d *coppicev1.Damage) damage {
		return damage{d.GetTenant(), d.GetRef(), string(d.GetPath()), d.GetOffset(), d.GetLength(), d.GetProblem()}
	})
	return report{len(found) == 0, r.GetDisks(), r.GetCheckpoints(), r.GetBytes(), found}
}

type tenant struct {
	Name            string `json:"name"`
	Disks           int32  `json:"disks"`
	MaxDisks        uint32 `json:"max_disks"`
	Quota           int64  `json:"quota"`
	Used            int64  `json:"used"`
	Bucket          string `json:"bucket"`
	CredentialsFile string `json:"credentials_file"`
	KeyFile         string `json:"key_file"`
	Fault           string `json:"fault"`

	LinkCredentialsFile string `json:"link_credentials_file"`
}

func tenantOf(t *coppicev1.Tenant) tenant {
	return tenant{
		t.GetName(), t.GetDisks(), t.GetMaxDisks(), t.GetQuota(), t.GetUsed(), t.GetBucket(), t.GetCredentialsFile(), t.GetKeyFile(), t.GetFault(),
		t.GetLinkCredentialsFile(),
	}
}

type token struct {
	ID       string     `json:"id"`
	Tenant   string     `json:"tenant"`
	Limited  bool       `json:"limited"`
	Ref      string     `json:"ref"`
	Branches bool       `json:"branches"`
	ReadOnly bool       `json:"read_only"`
	Admin    bool       `json:"admin"`
	Created  time.Time  `json:"created"`
	Expires  *time.Time `json:"expires"`
}

func tokenOf(t *coppicev1.Token) token {
	return token{
		t.GetId(), t.GetTenant(), t.GetLimited(), t.GetRef(), t.GetBranches(), t.GetReadOnly(), t.GetAdmin(),
		t.GetCreated().AsTime(), result.OptionalTime(t.GetExpires()),
	}
}
