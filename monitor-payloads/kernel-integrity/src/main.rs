//! The `kernel-integrity` payload, as the runtime starts it.

#![no_std]
#![no_main]
#![forbid(unsafe_code)]

bartizan_payload::entry!(bartizan_kernel_integrity::KernelIntegrity);
