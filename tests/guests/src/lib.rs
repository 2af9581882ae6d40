//! Bare-metal guests that probe and measure the hypervisor.
