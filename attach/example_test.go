package attach_test

import (
	"context"
	"fmt"
	"log"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/attach"
	"github.com/coppicefs/coppice/client"
)

// A sandbox host gives each guest a branch of an image.
func Example() {
	ctx := context.Background()
	c, err := client.New(client.Options{DataDir: "/var/lib/coppice"})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	if _, err := c.CreateBranch(ctx, &coppicev1.CreateBranchRequest{Source: "base@ready", Name: "vm-1"}); err != nil {
		log.Fatal(err)
	}
	root, err := attach.Attach(ctx, c, "vm-1", attach.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("boot from", root.Info().Device)
	if err := root.Detach(false); err != nil {
		log.Fatal(err)
	}
}
