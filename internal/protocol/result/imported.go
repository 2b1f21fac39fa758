package result

import (
	"fmt"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
)

// Imported is a disk that an import has made, with what that could not keep.
type Imported struct {
	Disk
	// DroppedACLs lists the first 1,000 of DroppedACLCount.
	DroppedACLs     []DroppedACL `json:"dropped_acls"`
	DroppedACLCount int64        `json:"dropped_acl_count"`
	// Image is set if the source was a container image.
	Image *ContainerImage `json:"image,omitempty"`
}

// ContainerImage is what a container image says of how to run it.
type ContainerImage struct {
	// ID is the digest of the image's configuration.
	ID         string   `json:"id"`
	Platform   string   `json:"platform"`
	Env        []string `json:"env"`
	User       string   `json:"user"`
	Dir        string   `json:"dir"`
	Entrypoint []string `json:"entrypoint"`
	Cmd        []string `json:"cmd"`
}

// DroppedACL is a path that was imported without its ACLs. The modes are in octal.
type DroppedACL struct {
	Path       string   `json:"path"`
	PathBase64 []byte   `json:"path_base64,omitempty"`
	Kinds      []string `json:"kinds"`
	OldMode    string   `json:"old_mode"`
	Mode       string   `json:"mode"`
}

// ImportedOf converts the answer to an import.
func ImportedOf(r *coppicev1.ImportDiskResponse) Imported {
	dropped := DroppedACLsOf(r.GetDroppedAcls())
	return Imported{Disk: DiskOf(r.GetDisk()), DroppedACLs: dropped, DroppedACLCount: r.GetDroppedAclCount()}
}

// DroppedACLsOf converts a list of dropped ACLs.
func DroppedACLsOf(dropped []*coppicev1.DroppedAcl) []DroppedACL {
	return List(dropped, func(d *coppicev1.DroppedAcl) DroppedACL {
		return DroppedACL{
			Path: string(d.GetPath()), PathBase64: bytesUnlessUTF8(d.GetPath()), Kinds: d.GetKinds(),
			OldMode: fmt.Sprintf("%04o", d.GetOldMode()), Mode: fmt.Sprintf("%04o", d.GetMode()),
		}
	})
}
