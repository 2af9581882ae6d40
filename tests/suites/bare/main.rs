//! The hypervisor as bare-metal guests find it. The guest is `tests/firmware/guest`, driven by its console.

/// Makes each function a pair of tests, one for each version of the GIC.
macro_rules! for_each_gic {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn gicv2() -> bartizan_harness::Result<()> {
                super::$name(2)
            }

            #[test]
            fn gicv3() -> bartizan_harness::Result<()> {
                super::$name(3)
            }
        }
    )*};
}

mod architecture;
mod boot;
mod checks;
mod console;
mod dma;
mod fuzz;
mod isolation;
mod life_cycle;
mod mailbox;
mod paging;
mod pins;
mod rig;
mod scaling;
mod slices;
mod supervision;
