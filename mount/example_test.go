package mount_test

import (
	"context"
	"log"
	"os"
	"os/exec"

	"github.com/coppicefs/coppice/client"
	"github.com/coppicefs/coppice/mount"
)

// A worker mounts a disk from a cluster for as long as one job runs.
func Example() {
	c, err := client.New(client.Options{Server: "https://a:7070,https://b:7070", Token: os.Getenv("COPPICE_TOKEN")})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	work, err := mount.New(context.Background(), c, "work", "/srv/work", mount.Options{Exclusive: true})
	if err != nil {
		log.Fatal(err)
	}
	if err := exec.Command("make", "-C", work.Dir()).Run(); err != nil {
		log.Print(err)
	}
	if err := work.Unmount(false); err != nil {
		log.Fatal(err)
	}
}
