//! The QEMU harness and the suites that run on real firmware.
