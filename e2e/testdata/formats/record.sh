# Makes stores with something of each kind in them, and leaves their servers killed. It writes store.tar.xz and survey.txt.
mkdir bucket cluster-bucket tenant-bucket linked
echo 'the key of this fixture' > key
echo 'the key before that one' > old-key

# Of a sandbox, only the record and the secrets stay. Its disks would be too large.
up --key-file old-key
coppice create base --from "$GUEST/rootfs.img"
coppice sandbox create box --from base --runtime qemu --kernel "$GUEST/vmlinuz" --initrd "$GUEST/initrd" --allow pypi --idle 1h
echo 'X-Key: not-a-real-secret' | coppice sandbox egress box --secret pypi.org
coppice sandbox stop box
coppice rm base
for disk in $(coppice ls | awk '/^box/ { print $1 }'); do
	device=$(coppice attach "$disk")
	blkdiscard -f "$device"
	coppice detach "$device"
done
coppice gc --grace 0s
down TERM
mv single first
up --take-over --old-key-file old-key
mkdir -p single/sandboxes && mv first/sandboxes/secrets single/sandboxes

coppice create work && coppice mount work work
(
	cd work
	mkdir -p deep/er many && echo hello > deep/er/notes.txt && ln deep/er/notes.txt second-name && ln -s deep/er shortcut
	for n in $(seq 300); do echo "$n" > "many/$n"; done
	seq 40000 > long && mkfifo pipe && mknod null c 1 3 && printf 'odd' > $'new\nline \xff'
	printf 'far' | dd of=sparse bs=1 seek=3M && fallocate -l 64K allocated
	chown 1234:5678 long && chmod 4751 long && touch -d '2001-02-03 04:05:06.789' long
	python -c 'import os; os.setxattr("long", "user.kind", b"numbers")'
)
coppice checkpoint work first --good -m 'the first' --label stage=one
coppice image share work@first
coppice branch work@first attempt && coppice mount attempt attempt
echo better > attempt/deep/er/notes.txt && rm -r attempt/many/2*
coppice unmount attempt && coppice merge attempt work
coppice try work -- sh -c 'echo half > work/long; exit 1' || :

coppice create vm --block 1TiB && coppice mount vm vm
for offset in 0 1000001 $((1 << 39)); do seq 2000 | dd of=vm/disk.img bs=64K seek=$offset oflag=seek_bytes conv=notrunc,fsync; done
coppice unmount vm && coppice checkpoint vm booted

coppice token create --json > keys.json
python "$FORMATS/objects.py" fill

# Unpacking makes a folder's objects look new, so the checkpoint has only those that write-back replaces.
echo before > linked/changed && echo doomed > linked/deleted
coppice create view --link file:///mnt/linked && coppice mount view view
cat view/* && coppice checkpoint view early
echo after > view/changed && rm view/deleted && echo new > view/added
coppice unmount view && coppice flush

coppice tenant create acme --quota 1G --bucket file:///mnt/tenant-bucket
coppice --tenant acme create own --from linked
coppice --tenant acme branch work@first shared --image
coppice --tenant acme token create --disk own --read-only > reader.token
coppice gc --grace 0s
python "$FORMATS/survey.py" > survey.txt
coppice flush

# These are only in journals.
coppice create late --from linked
down KILL
umount -l work
cluster_up
coppice --data a create flushed --from linked && coppice --data a flush
coppice --data a create late --from linked
down KILL

# With no bucket, the data of the first disk stays in a segment that a manifest lists.
coppice serve --data no-bucket 2>> server.log &
await --data no-bucket
coppice --data no-bucket create flushed --from linked && coppice --data no-bucket flush
coppice --data no-bucket create late --from linked
down KILL

tar -c --sparse --sort=name --exclude='*.sock' --exclude=ballast a b c single ./*bucket linked key keys.json reader.token | xz -9 > store.tar.xz
