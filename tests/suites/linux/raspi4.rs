//! The main promises, on the Raspberry Pi 4.

use bartizan_abi::wire::Source;
use bartizan_harness::Result;

use crate::device::{LONG_TIMEOUTS, Setup};

const RASPI4: Setup = Setup {
    board: "raspi4",
    ..LONG_TIMEOUTS
};

#[test]
#[ignore = "slow"]
fn a_panic_restarts_linux_alone_and_a_bit_flipped_in_the_new_one_cuts_it_off() -> Result<()> {
    let mut device = RASPI4.admitted()?;
    // The harness must notice, and not wait for a status that will never come.
    let outcome = device.shell("echo c >/proc/sysrq-trigger");
    let error = outcome.expect_err("Linux went on").to_string();
    assert!(error.starts_with("`linux` restarted"), "{error}");
    device.expect("[hv] linux restarting")?;
    device.wait_for_shell()?;
    // A proxy that remembers nothing can admit only the new Linux.
    device.replace_proxy()?;
    device.expect_admitted()?;
    assert_eq!(device.console().matches("[hv] kernel started").count(), 1);

    let address = device.unused_code()?;
    device.flip_bit(address, 5)?;
    device.expect_finding(Source::KERNEL_CODE, address)
}
