//! The real proxy as a service, with simulated devices. `linux` has it with the real firmware.

mod administration;
mod attestation;
mod backups;
mod enrolment;
mod formats;
mod gates;
mod https;
mod kernel;
mod mistakes;
mod omissions;
mod openapi;
mod page;
mod power_cuts;
mod routes;
mod selections;
mod shut;
mod states;
mod storage;
mod tcx;
mod tokens;
mod tunnel;
mod upgrades;
mod verdicts;
mod webhooks;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_fakes::device::Running;
use bartizan_harness::proxy::Proxy;

/// Timing under which a slow host shuts no gate.
const DEFAULTS: &str = "
    [defaults]
    reference = 'a.reference'
    interval = '50ms'
    timeout = '1h'
    max_check_age = '1h'
    run_timeout = '1h'
";

/// The table of a device behind the userspace gate, whose keys are `NAME.key`.
fn entry(name: &str) -> String {
    format!("[device.{name}]\nkeys = '{name}.key'\nsockets = ['{name}.device', '{name}.uplink']\n")
}

/// A proxy that has admitted the device `pump`. Its file has these further lines at the `top`, and
/// in the device's table.
fn admitted(top: &str, keys: &str) -> Result<(Proxy, Identity, Running)> {
    let mut proxy = Proxy::new()?;
    let identity = proxy.provision("pump")?;
    proxy.configure(&format!("{top}{DEFAULTS}{}{keys}", entry("pump")))?;
    proxy.start()?;
    let device = proxy.boot(&identity)?;
    proxy.expect("admitted")?;
    Ok((proxy, identity, device))
}

/// The state of the device `name`, and whether its gate is open.
#[track_caller]
fn assert_stands(proxy: &Proxy, name: &str, state: &str, is_open: bool) {
    let status = proxy.json(&format!("status {name}")).unwrap();
    assert!(
        status["state"] == state && status["open"] == is_open,
        "{status}"
    );
}
