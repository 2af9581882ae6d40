//! The proxy's attestation of devices that lie in each way that they can.

use std::fs;

use anyhow::Result;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_fakes::device::{DeviceState, Running, Simulated};
use bartizan_harness::proxy::{Proxy, eventually};
use bartizan_quote::Signer;

use crate::{DEFAULTS, admitted, assert_stands, entry};

/// The length of each record that [`a_device_that_fails_is_never_admitted_and_the_cause_is_named`]
/// adds.
const RECORD: usize = 34 + 6;

fn wait_for_entries(proxy: &Proxy, entries: u64) -> Result<()> {
    eventually("an attestation", || {
        Ok((proxy.json("status pump")?["attestation"]["entries"] == entries).then_some(()))
    })
}

#[test]
fn a_device_that_fails_is_never_admitted_and_the_cause_is_named() -> Result<()> {
    const ALTERED: &str = "the list does not give the quoted register";
    type Lie = fn(&mut DeviceState);
    let lies: [(u8, Lie, &str); _] = [
        (3, |_| (), "entry 1, linux/kernel (sha256 0303"),
        (
            1,
            |device| device.measure("/bin/<b>\n", 9),
            r"entry 4, /bin/<b>\n (sha256 0909",
        ),
        (1, |device| *device.list.last_mut().unwrap() ^= 1, ALTERED),
        (1, |device| device.measured.bytes -= RECORD as u64, ALTERED),
        (
            1,
            |device| device.list.truncate(device.list.len() - RECORD),
            ALTERED,
        ),
        (
            1,
            |device| {
                device
                    .list
                    .last_chunk_mut::<{ 2 * RECORD }>()
                    .unwrap()
                    .rotate_left(RECORD)
            },
            ALTERED,
        ),
        (
            1,
            |device| device.signer = Signer::new(&[7; _]),
            "the quote is not signed by this device's key",
        ),
        (
            1,
            |device| device.measured.lost = 1,
            "the list has overflowed after 4 entries",
        ),
    ];
    let mut proxy = Proxy::new()?;
    fs::write(
        proxy.folder().join("allow"),
        format!("{}  /a\n{}  /b\n", "05".repeat(32), "06".repeat(32)),
    )?;
    let names = Vec::from_iter((0..lies.len()).map(|number| format!("d{number}")));
    let identities = Vec::from_iter(names.iter().map(|name| proxy.provision(name).unwrap()));
    proxy.configure(&format!(
        "{DEFAULTS}allow = 'allow'\n{}",
        String::from_iter(names.iter().map(|name| entry(name)))
    ))?;
    proxy.start()?;
    for ((kernel, lie, cause), (name, identity)) in
        lies.into_iter().zip(names.iter().zip(&identities))
    {
        let mut device = Simulated::boot(identity, kernel)?;
        device.state.measure("/bin/a", 5);
        device.state.measure("/bin/b", 6);
        lie(&mut device.state);
        let _device = Running::connect(device, proxy.address)?;
        proxy.expect(&format!("{name}: quarantined: attestation failed: {cause}"))?;
        assert_eq!(proxy.json(&format!("status {name}"))?["openings"], 0);
    }
    Ok(())
}

#[test]
fn only_new_entries_are_fetched_even_if_the_list_grows_during_a_quote() -> Result<()> {
    let (proxy, _, mut device) = admitted("", "attest_every = '100ms'")?;
    let start = device.lock().state.list.len() as u64;
    {
        let state = &mut device.lock().state;
        (0..300).for_each(|number| state.measure(&format!("/bin/{number}"), 1));
        state.requests = Vec::new();
        state.late_entry = Some("/late");
    }
    wait_for_entries(&proxy, 303)?;
    device.reconnect(proxy.address)?;
    device.lock().state.measure("/after", 1);
    wait_for_entries(&proxy, 304)?;
    let offsets =
        Vec::from_iter(
            device
                .lock()
                .state
                .requests
                .iter()
                .filter_map(|request| match request {
                    ManagementRequest::Fetch(offset) => Some(*offset),
                    _ => None,
                }),
        );
    assert!(
        offsets[0] == start && offsets.is_sorted_by(|a, b| a < b),
        "{offsets:?}"
    );
    assert_eq!(proxy.json("status pump")?["openings"], 1);
    Ok(())
}

#[test]
fn both_releases_are_valid_during_an_update_and_a_withdrawn_one_is_cut() -> Result<()> {
    let (mut proxy, _, pump) = admitted("", "")?;
    let identity = proxy.provision("fan")?;
    let file = |references| {
        format!("{DEFAULTS}{}{}", entry("pump"), entry("fan")).replace("'a.reference'", references)
    };
    proxy.configure(&file("['a.reference', 'b.reference']"))?;
    proxy.run("reload")?;
    let _fan = Running::connect(Simulated::boot(&identity, 2)?, proxy.address)?;
    proxy.expect("fan: attested: release b")?;
    pump.send(|device| {
        device.state.measure("refused /tmp/odd", 8);
        device.tell(ManagementResponse::ListGrew)
    })?;
    proxy.expect("pump: the device did not start a program: entry 2, refused /tmp/odd")?;
    assert_stands(&proxy, "pump", "admitted", true);

    proxy.configure(&file("'b.reference'"))?;
    proxy.run("reload")?;
    eventually("a cut", || {
        Ok((proxy.json("status pump")?["state"] == "quarantined").then_some(()))
    })?;
    assert_stands(&proxy, "fan", "admitted", true);
    Ok(())
}
