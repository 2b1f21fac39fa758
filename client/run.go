package client

import (
	"context"
	"os/exec"
	"strconv"
)

// Command returns the command that runs a program with "coppice run", so that it alone sees a ref at the directory at.
// If that is empty, it is where the disk's origin is mounted. The program coppice must be on the PATH.
//
// The command reaches the client's server with the client's token, and is part of any try that ctx is. A CA of the
// client's is not passed on, so name its file in $COPPICE_CA.
func (c *Client) Command(ctx context.Context, ref, at string, args ...string) *exec.Cmd {
	flags := []string{"run", ref}
	if at != "" {
		flags = append(flags, "--at", at)
	}
	opts, cmd := c.caller.opts, exec.CommandContext(ctx, "coppice", append(append(flags, "--"), args...)...)
	cmd.Env = append(cmd.Environ(), "COPPICE_DATA="+opts.DataDir, "COPPICE_SERVER="+opts.Server,
		"COPPICE_TOKEN="+opts.Token, "COPPICE_TENANT="+opts.Tenant,
		"COPPICE_INSECURE="+strconv.FormatBool(opts.Insecure), tryVariable+"="+tryKeys(ctx))
	return cmd
}
