#!/bin/sh
# Boots two generations of Firecracker microVMs from one root image. It needs root, /dev/kvm and a running server.
#
#   examples/firecracker.sh ROOT_IMAGE KERNEL [INITRD]
#
# The image is a raw ext4 with /bin/sh, and a reboot command that takes -f. It leaves the disks base, parent, left and right.
set -eu
image=$1 kernel=$2 initrd=${3:+"\"initrd_path\": \"$3\","}
config=$(mktemp)
device=
trap 'rm -f "$config"; test -z "$device" || coppice detach --force "$device"' EXIT

# boot DISK COMMAND runs a command as the guest's init. Firecracker exits when the guest reboots.
boot() {
	device=$(coppice attach "$1")
	cat > "$config" <<END
{
  "boot-source": {
    "kernel_image_path": "$kernel", $initrd
    "boot_args": "console=ttyS0 quiet reboot=k panic=1 ${BOOT_ARGS:-} init=/bin/sh -- -c \"$2; sync; reboot -f\""
  },
  "drives": [{
    "drive_id": "root", "path_on_host": "$device", "is_root_device": true, "is_read_only": false,
    "cache_type": "Writeback"
  }],
  "machine-config": {"vcpu_count": 1, "mem_size_mib": 192}
}
END
	"${FIRECRACKER:-firecracker}" --no-api --level Error --config-file "$config" < /dev/null
	coppice detach "$device"
	device=
}

coppice create base --from "$image"
coppice branch base parent
boot parent 'echo parent > /history'

coppice checkpoint parent ready --good
for child in left right; do
	coppice branch parent@ready $child
	boot $child "echo $child >> /history; echo history: \$(cat /history)"
done
