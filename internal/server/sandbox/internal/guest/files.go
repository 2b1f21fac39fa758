package guest

import "time"

// FileOp says what to do with a file.
type FileOp string

// The operations on files. Read sends stdout frames, Write takes input frames, and List and Watch send items.
const (
	OpStat   FileOp = "stat"
	OpList   FileOp = "list"
	OpRead   FileOp = "read"
	OpWrite  FileOp = "write"
	OpMkdir  FileOp = "mkdir"
	OpMove   FileOp = "move"
	OpRemove FileOp = "remove"
	OpWatch  FileOp = "watch"
)

// FileRequest is a request about a file. Its fields mean what they do in the API. Paths are bytes, since they need not
// be UTF-8.
type FileRequest struct {
	Op              FileOp            `json:"op"`
	Path            []byte            `json:"path"`
	User            string            `json:"user"`
	To              []byte            `json:"to,omitempty"`
	Depth           int32             `json:"depth,omitempty"`
	Recursive       bool              `json:"recursive,omitempty"`
	Archive         bool              `json:"archive,omitempty"`
	AttributePrefix string            `json:"attribute_prefix,omitempty"`
	Attributes      map[string][]byte `json:"attributes,omitempty"`
}

// File is the API's GuestFile.
type File struct {
	Path       []byte            `json:"path"`
	Kind       string            `json:"kind"`
	Size       int64             `json:"size"`
	Mode       uint32            `json:"mode"`
	Owner      string            `json:"owner"`
	Group      string            `json:"group"`
	Modified   time.Time         `json:"modified"`
	Target     []byte            `json:"target,omitempty"`
	Attributes map[string][]byte `json:"attributes,omitempty"`
}

// Event is a change in a directory that is watched.
type Event struct {
	Kind string `json:"kind"`
	Path []byte `json:"path"`
	File *File  `json:"file,omitempty"`
}
