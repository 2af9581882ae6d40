//! The Ethernet controller's filter, with a model of the controller behind it.

use bartizan_harness::{Result, genet};

#[test]
fn debians_driver_carries_traffic_and_root_cannot_aim_a_frame_at_the_monitor() -> Result<()> {
    let mut linux = genet::boot("6.12")?.start()?;
    genet::carry_traffic(&mut linux, 2)?;
    genet::aim_at_others(&mut linux)
}
