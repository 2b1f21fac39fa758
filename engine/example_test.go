package engine_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/coppicefs/coppice/engine"
)

func check[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// A branch starts as a checkpoint, and goes its own way from there.
func Example() {
	ctx := context.Background()
	dir := check(os.MkdirTemp("", "coppice"))
	defer os.RemoveAll(dir)
	e := check(engine.Open(dir, engine.Options{}))
	defer e.Close()

	check(e.Create(ctx, "main", engine.CreateOptions{}))
	files := check(e.OpenFiles(ctx, engine.Ref{Disk: "main"}, engine.OpenOptions{}))
	plan, _, err := files.Create(engine.Root, "plan.txt", engine.Spec{Mode: 0o644})
	if err != nil {
		log.Fatal(err)
	}
	check(plan.WriteAt([]byte("plan A"), 0))

	saved := check(e.Checkpoint(ctx, "main", engine.CheckpointOptions{Name: "first"}))
	check(plan.WriteAt([]byte("plan B"), 0))
	check(e.Branch(ctx, saved.Ref, "retry"))

	for _, disk := range []string{"main", "retry"} {
		files := check(e.OpenFiles(ctx, engine.Ref{Disk: disk}, engine.OpenOptions{ReadOnly: true}))
		attr := check(files.Resolve("plan.txt"))
		text := make([]byte, attr.Size)
		check(check(files.Open(attr.Ino, false)).ReadAt(text, 0))
		fmt.Printf("%s: %s\n", disk, text)
	}
	// Output:
	// main: plan B
	// retry: plan A
}
