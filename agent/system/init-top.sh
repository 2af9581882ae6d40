#!/bin/sh
# Has the reference taken before udev loads a driver, and so before the root is mounted.
[ "$1" = prereqs ] && exit 0
# This comes from the kernel's command line, for a boot with no hypervisor.
[ "${bartizan:-}" = off ] && exit 0

modprobe -qa virtio_mmio virtio_console
bartizan-agent early && exit 0

# Going on would leave the one request for a reference to whatever runs later.
echo o >/proc/sysrq-trigger
while :; do sleep 60; done
