package guest

import "time"

// Command is a command to run. Its input follows on the same connection, or comes with Input requests.
type Command struct {
	ID      string        `json:"id"`
	Args    []string      `json:"args"`
	Env     []string      `json:"env"`
	Dir     string        `json:"dir"`
	Timeout time.Duration `json:"timeout_ns"`

	// The rest need an agent of Version 1.

	User     string `json:"user,omitempty"`
	Terminal *Size  `json:"terminal,omitempty"`
	// Background keeps the command's output and result after they have been delivered.
	Background bool `json:"background,omitempty"`
}

// Size is the size of a terminal.
type Size struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// Process is a command that has been started.
type Process struct {
	Command
	PID     int32     `json:"pid"`
	Started time.Time `json:"started"`
	// Result is nil while it runs.
	Result *Result `json:"result,omitempty"`
}

// In each of these requests, ID is a command's id or its process id.
type (
	// Join follows a command's output from an offset, or from now on if that is negative.
	Join struct {
		ID     string `json:"id"`
		Offset int64  `json:"offset"`
	}
	// Input gives a command the input frames that follow, and then closes its stdin unless KeepOpen is set.
	Input struct {
		ID       string `json:"id"`
		KeepOpen bool   `json:"keep_open"`
	}
	// Signal signals a command's process group.
	Signal struct {
		ID     string `json:"id"`
		Number int32  `json:"number"`
	}
	// Resize changes the size of a command's terminal.
	Resize struct {
		ID string `json:"id"`
		Size
	}
)
