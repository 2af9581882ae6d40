//! The hypervisor for QEMU's virt machine.
