// Package mountd is the host daemon, which owns a machine's mounts and devices so that they outlast the commands that
// made them, their servers, and the daemon's own program.
//
// Each user of a host has one Daemon, which the first mount or attachment starts. It hands all that it serves to a
// successor in an upgrade. A Mount can also be served by any other process, and looks the same from outside.
//
// Each mount has a folder named for its device number, with a Record, a log and a control socket. Through the socket
// another process learns whether the mount's last writes are durable, which the kernel's own unmount cannot say.
//
// A mount leaves the tree only when somebody unmounts it. If it ends in any other way it stays there, dead, so that no
// write reaches the folder beneath.
//
// Lock order: Daemon.changing, then Mount.mu or Daemon.mu.
package mountd
