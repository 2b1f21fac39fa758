package transfer

import "strings"

// cursor holds the directories on the way from a root to the one that was last asked for. An entry usually lies
// beside the one before it, so finding its directory takes few lookups, however deep that is.
type cursor[Dir any] struct {
	// enter returns a directory in parent. Its path is given for errors.
	enter func(parent Dir, name, path string) (Dir, error)
	// leave, if set, is called for each directory that the cursor no longer holds.
	leave func(Dir)

	root  Dir
	names []string
	dirs  []Dir // one for each name
}

// seek returns the directory at a clean path.
func (c *cursor[Dir]) seek(path string) (Dir, error) {
	dir, depth, end := c.root, 0, -1
	if path == "." {
		c.rewind(0)
		return dir, nil
	}
	for name := range strings.SplitSeq(path, "/") {
		end += 1 + len(name)
		if depth == len(c.names) || c.names[depth] != name {
			c.rewind(depth)
			child, err := c.enter(dir, name, path[:end])
			if err != nil {
				return child, err
			}
			c.names, c.dirs = append(c.names, strings.Clone(name)), append(c.dirs, child)
		}
		dir = c.dirs[depth]
		depth++
	}
	c.rewind(depth)
	return dir, nil
}

// rewind leaves every directory below a depth.
func (c *cursor[Dir]) rewind(depth int) {
	if c.leave != nil {
		for _, dir := range c.dirs[depth:] {
			c.leave(dir)
		}
	}
	c.names, c.dirs = c.names[:depth], c.dirs[:depth]
}
