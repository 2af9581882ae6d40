#!/bin/sh
# Has initramfs-tools put the agent, and the drivers of its ports, in the initramfs.
set -e
[ "$1" = prereqs ] && exit 0

# shellcheck source=/dev/null
. /usr/share/initramfs-tools/hook-functions
copy_file binary /usr/sbin/bartizan-agent /sbin/bartizan-agent
if [ -e /etc/bartizan/excludes ]; then
    copy_file text /etc/bartizan/excludes
fi
manual_add_modules virtio_mmio virtio_console
