package client_test

import (
	"context"
	"log"
	"os"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/client"
)

func Example() {
	c, err := client.New(client.Options{Server: "https://coppice.example:7070", Token: os.Getenv("COPPICE_TOKEN")})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	request := &coppicev1.CreateBranchRequest{Source: "work", Name: "attempt", Count: 8}
	if _, err := c.CreateBranch(context.Background(), request); err != nil {
		log.Print(err)
	}
}
