package main

import (
	"time"

	"github.com/spf13/cobra"

	coppicev1 "github.com/coppicefs/coppice/api/v1"
	"github.com/coppicefs/coppice/internal/protocol/result"
)

func (a *app) image() *cobra.Command {
	return commandGroup(&cobra.Command{
		Use:   "image",
		Short: "Share checkpoints for every tenant to branch",
		Long: `An image is a checkpoint of the tenant "default" that every tenant may branch. A branch gets its files,
and none of its old S3 versions or unfinished uploads. Tenants share nothing else.`,
		Example: "  coppice image share debian@12\n  coppice --tenant acme branch --image debian@12 vm",
	},
		a.setImage("share", "Make a checkpoint an image", true, "Every tenant may now branch %s."),
		a.setImage("unshare",
			"Stop sharing an image; its branches are not affected", false, "%s is no longer an image."),
		a.imageList())
}

func (a *app) setImage(name, short string, shared bool, done string) *cobra.Command {
	return a.takes(&cobra.Command{
		Use: name + " DISK@CHECKPOINT", Short: short, Example: "  coppice image " + name + " debian@12",
		RunE: func(cmd *cobra.Command, args []string) error {
			_, err := a.client.SetImage(cmd.Context(), &coppicev1.SetImageRequest{Ref: args[0], Shared: shared})
			if err != nil {
				return err
			}
			return a.print(map[string]any{"ref": args[0], "image": shared}, func(p page) { p.linef(done, args[0]) })
		},
	}, refArg)
}

func (a *app) imageList() *cobra.Command {
	return a.takes(&cobra.Command{
		Use: "ls", Aliases: []string{"list"}, Short: "List images", Example: "  coppice image ls",
		RunE: func(cmd *cobra.Command, _ []string) error {
			response, err := a.client.ListImages(cmd.Context(), &coppicev1.ListImagesRequest{})
			if err != nil {
				return err
			}
			list := result.List(response.GetImages(), result.CheckpointOf)
			return a.print(map[string]any{"images": list}, func(p page) {
				p.row("IMAGE", "CREATED", "USED", "MESSAGE")
				for _, c := range list {
					p.row(c.Ref, c.Created.Local().Format(time.DateTime), bytesText(c.Used), orDash(c.Message))
				}
			})
		},
	})
}
