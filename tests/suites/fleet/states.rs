//! How a device comes into quarantine, and what does and does not get it out.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_fakes::device::{FINDING, Running, Simulated};
use bartizan_harness::proxy::{Proxy, eventually};
use nix::sys::signal::Signal;

use crate::{DEFAULTS, admitted, assert_stands, entry};

fn requests(device: &Running, is_wanted: fn(&ManagementRequest) -> bool) -> usize {
    device
        .lock()
        .state
        .requests
        .iter()
        .filter(|request| is_wanted(request))
        .count()
}

#[test]
fn a_release_clears_the_latch_takes_a_fresh_attestation_and_is_recorded() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "")?;
    assert!(
        proxy
            .run("release pump")
            .unwrap_err()
            .to_string()
            .contains("not in quarantine")
    );
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    let quotes = requests(&device, |request| {
        matches!(request, ManagementRequest::Quote(_))
    });
    proxy.run("release pump --restart --reason=inspected")?;
    for line in [
        "released by an operator, with a restart: inspected",
        "cleared its verdict",
        "attested",
        "admitted",
    ] {
        proxy.expect(line)?;
    }
    assert_eq!(
        requests(&device, |request| matches!(
            request,
            ManagementRequest::Release { restart: true, .. }
        )),
        1
    );
    assert!(
        requests(&device, |request| matches!(
            request,
            ManagementRequest::Quote(_)
        )) > quotes
    );
    assert_eq!(proxy.json("report pump")?["findings"][0]["cause"], FINDING);
    assert!(proxy.run("events pump")?.contains("inspected"));

    proxy.run("quarantine pump --reason=audit")?;
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn a_device_that_has_not_connected_is_shown_with_what_to_look_at() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let identity = proxy.provision("pump")?;
    proxy.configure(&format!("{DEFAULTS}{}", entry("pump")))?;
    proxy.start()?;
    assert!(proxy.run("status")?.contains("has never connected"));
    assert!(proxy.run("report pump")?.contains("If Linux panics"));

    let device = proxy.boot(&identity)?;
    proxy.expect("admitted")?;
    assert!(!proxy.run("report pump")?.contains("LOOK AT"));
    drop(device);
    proxy.start()?;
    let status = proxy.run("status")?;
    assert!(status.contains("not connected since the proxy started"));
    Ok(())
}

#[test]
fn a_new_boot_is_admitted_unattended_only_after_a_clean_shutdown() -> Result<()> {
    let (mut proxy, identity, device) = admitted("", "")?;
    device.send(|device| {
        device.state.status.reference = false;
        device.tell(ManagementResponse::ShutdownNotice)
    })?;
    eventually("a dismissal", || {
        Ok((requests(&device, |request| {
            *request == ManagementRequest::ShutdownStored
        }) == 1)
            .then_some(()))
    })?;
    proxy.expect("unreachable: the device has shut down")?;
    drop(device);
    proxy.start()?;
    let device = proxy.boot(&identity)?;
    proxy.expect("admitted")?;

    // The power goes while the proxy is down too.
    proxy.start()?;
    drop(device);
    let device = proxy.boot(&identity)?;
    proxy.expect("quarantined: a new boot followed no clean shutdown")?;
    proxy.run("release pump")?;
    proxy.expect("admitted")?;

    proxy.configure(&format!("{DEFAULTS}{}new_boot = 'admit'", entry("pump")))?;
    proxy.run("reload")?;
    drop(device);
    let _device = proxy.boot(&identity)?;
    for line in [
        "pump: a new boot followed no clean shutdown",
        "waiting",
        "attested",
        "admitted",
    ] {
        proxy.expect(line)?;
    }
    Ok(())
}

#[test]
fn a_clean_shutdown_does_not_take_an_unknown_program_with_it() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "")?;
    device.send(|device| {
        device.state.measure("unknown", 9);
        device.state.status.reference = false;
        device.tell(ManagementResponse::ShutdownNotice)
    })?;
    proxy
        .expect("quarantined: attestation failed: entry 2, unknown")
        .map(drop)
}

#[test]
fn a_handshake_that_ends_late_is_no_clone() -> Result<()> {
    let (mut proxy, identity, device) = admitted("", "new_boot = 'admit'")?;
    drop(device);
    let mut device = Simulated::boot(&identity, 1)?;
    let mut first = TcpStream::connect(proxy.address)?;
    first.write_all(&device.greet().unwrap())?;
    let mut answer = [0; 256];
    let length = first.read(&mut answer)?;
    let held_back = device.answer(&answer[2..length]).unwrap();
    let device = Running::connect(device, proxy.address)?;
    proxy.expect("admitted")?;
    first.write_all(&held_back)?;
    first.read_to_end(&mut Vec::new())?;
    assert_stands(&proxy, "pump", "admitted", true);
    assert!(!device.is_cut_off());
    Ok(())
}

#[test]
fn two_live_connections_with_one_key_are_a_clone_and_a_reconnection_is_not() -> Result<()> {
    let (mut proxy, identity, mut device) = admitted("", "new_boot = 'admit'")?;
    for _ in 0..4 {
        device.reconnect(proxy.address)?;
    }
    device.hang_up();
    let quotes = requests(&device, |request| {
        matches!(request, ManagementRequest::Quote(_))
    });
    device.reconnect(proxy.address)?;
    eventually("a session", || {
        Ok((requests(&device, |request| {
            matches!(request, ManagementRequest::Quote(_))
        }) > quotes)
            .then_some(()))
    })?;
    assert_stands(&proxy, "pump", "admitted", true);
    let _twin = proxy.boot(&identity)?;
    proxy.expect("quarantined: a clone")?;
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn a_maintenance_window_holds_the_gate_and_excuses_a_boot_until_it_ends() -> Result<()> {
    let (mut proxy, identity, device) = admitted("", "")?;
    proxy.run("maintenance pump --for=1h --reason=update")?;
    proxy.start()?;
    drop(device);
    let device = proxy.boot(&identity)?;
    proxy.expect("admitted")?;
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    assert_stands(&proxy, "pump", "quarantined", true);
    proxy.run("maintenance pump --for=1s")?;
    proxy.expect("the maintenance window has ended")?;
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn report_only_mode_is_recorded_and_cuts_only_on_an_operators_word() -> Result<()> {
    let (mut proxy, _, device) = admitted("", "report_only = true")?;
    device.send(Simulated::tamper)?;
    proxy.expect("quarantined")?;
    assert_stands(&proxy, "pump", "quarantined", true);
    assert!(proxy.run("events")?.contains("report-only mode is on"));
    proxy.run("quarantine pump")?;
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn a_reload_drops_no_healthy_device_and_frees_no_quarantined_one() -> Result<()> {
    let (mut proxy, _, pump) = admitted("", "")?;
    let identity = proxy.provision("fan")?;
    let both = format!("{DEFAULTS}{}", entry("pump"));
    proxy.configure(&format!("{both}interval = '20ms'\n{}", entry("fan")))?;
    proxy.signal(Signal::SIGHUP)?;
    proxy.expect("reloaded the configuration: 2 devices")?;
    let fan = proxy.boot(&identity)?;
    proxy.expect("fan: admitted")?;

    let fan_entry = entry("fan");
    for (text, cause) in [
        (
            format!("{both}intervall = '1s'\n{fan_entry}"),
            "unknown field `intervall`",
        ),
        (format!("{both}timeout = '1'\n{fan_entry}"), "line 16"),
        (
            format!("{both}{}", fan_entry.replace("fan.key", "pump.key")),
            "the same key",
        ),
        (
            format!("{both}{fan_entry}{}", entry("absent")),
            "absent.key",
        ),
        (
            format!("{both}{fan_entry}").replace("a.reference", "c.reference"),
            "c.reference",
        ),
        (format!("private = false\n{both}"), "only with a restart"),
    ] {
        proxy.configure(&text)?;
        let error = proxy.run("reload").unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_stands(&proxy, "fan", "admitted", true);
        assert_stands(&proxy, "pump", "admitted", true);
    }

    fan.send(Simulated::tamper)?;
    proxy.expect("fan: quarantined")?;
    fs::rename(
        proxy.folder().join("fan.key"),
        proxy.folder().join("blower.key"),
    )?;
    for entries in [String::new(), entry("blower")] {
        proxy.configure(&format!("{both}{entries}"))?;
        proxy.run("reload")?;
    }
    assert_stands(&proxy, "blower", "quarantined", false);
    assert_eq!(proxy.json("status pump")?["openings"], 1);
    assert!(!pump.is_cut_off());

    // Nor does going back to a name that was free, even by a restart.
    let renamed = |name: &str| {
        format!(
            "{DEFAULTS}{}",
            entry("pump").replace("device.pump", &format!("device.{name}"))
        )
    };
    proxy.configure(&renamed("other"))?;
    proxy.run("reload")?;
    proxy.run("quarantine other")?;
    proxy.configure(&renamed("pump"))?;
    proxy.start()?;
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

#[test]
fn a_flood_or_a_stall_costs_only_its_sender() -> Result<()> {
    let (mut proxy, _, pump) = admitted("", "")?;
    let identity = proxy.provision("fan")?;
    proxy.configure(&format!("{DEFAULTS}{}{}", entry("pump"), entry("fan")))?;
    proxy.run("reload")?;
    let fan = proxy.boot(&identity)?;
    proxy.expect("fan: admitted")?;

    let mut stalled = Vec::new();
    for address in [proxy.address, proxy.admin].repeat(100) {
        stalled.push(TcpStream::connect(address)?);
        // The proxy may have hung up already.
        let _ = stalled.last().unwrap().write_all(&[70]);
    }
    let start = std::time::Instant::now();
    while fan
        .send(|device| device.tell(ManagementResponse::ListGrew))
        .is_ok()
        && !fan.is_cut_off()
    {
        assert!(start.elapsed().as_secs() < 60, "the flood is never stopped");
    }
    proxy.expect("fan: dropped a connection that sent too much")?;
    assert_eq!(proxy.json("status pump")?["openings"], 1);
    pump.send(Simulated::tamper)?;
    proxy.expect("pump: quarantined").map(drop)
}
