//! An allow-list that changes while its devices run: each entry is judged by the lists under which
//! it ran, and listing a program once never hides it.

use std::fs;
use std::process::Command;

use anyhow::Result;
use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_attestation::{AllowList, Omission, Reference};
use bartizan_fakes::device::{self, Running, Simulated};
use bartizan_harness::proxy::Proxy;
use nix::sys::signal::Signal;

use crate::storage::database;
use crate::{DEFAULTS, assert_stands, entry};

/// The digests of three versions of one program.
const OLD: u8 = 5;
const NEW: u8 = 6;
const NEWER: u8 = 7;
const UNKNOWN: u8 = 9;

fn list(programs: &[u8]) -> Vec<u8> {
    let line = |&byte: &u8| AllowList::line(&[byte; _], b"/bin/app");
    programs.iter().flat_map(line).collect()
}

fn allow(proxy: &Proxy, programs: &[u8]) -> Result<()> {
    Ok(fs::write(proxy.folder().join("allow"), list(programs))?)
}

fn reload(proxy: &Proxy, programs: &[u8]) -> Result<()> {
    allow(proxy, programs)?;
    proxy.run("reload").map(drop)
}

/// A proxy that has admitted `pump`, which has run the old version.
fn running_old() -> Result<(Proxy, Running)> {
    let mut proxy = Proxy::new()?;
    let identity = proxy.provision("pump")?;
    allow(&proxy, &[OLD])?;
    proxy.configure(&format!("{DEFAULTS}allow = 'allow'\n{}", entry("pump")))?;
    proxy.start()?;
    let mut device = Simulated::boot(&identity, 1)?;
    device.state.measure("/bin/app", OLD);
    let device = Running::connect(device, proxy.address)?;
    proxy.expect("admitted")?;
    Ok((proxy, device))
}

fn run(device: &Running, program: u8) -> Result<()> {
    device.send(|device| {
        device.state.measure("/bin/app", program);
        device.tell(ManagementResponse::ListGrew)
    })
}

/// The digests that the device has been told to retire.
fn retired(device: &Running) -> Vec<u8> {
    let digest = |request: &ManagementRequest| match request {
        ManagementRequest::Retire(digest) => Some(digest[0]),
        _ => None,
    };
    let device = device.lock();
    device.state.requests.iter().filter_map(digest).collect()
}

fn expect_blame(proxy: &mut Proxy, index: u64, program: u8) -> Result<String> {
    proxy.expect(&format!(
        "quarantined: attestation failed: entry {index}, /bin/app (sha256 {program:02x}"
    ))
}

/// What `bartizan attest` says, and whether the device passes.
fn attest(proxy: &Proxy, words: &str) -> Result<(bool, String)> {
    let output = Command::new(bartizan_harness::binary("bartizan", "bartizan")?)
        .current_dir(proxy.folder())
        .env("BARTIZAN_ADMIN", proxy.admin.to_string())
        .env("BARTIZAN_TOKEN_FILE", "token")
        .arg("attest")
        .args(words.split(' '))
        .args("--reference a.reference --allow allow --key pump.key".split(' '))
        .output()?;
    Ok((output.status.success(), String::from_utf8(output.stdout)?))
}

#[test]
fn an_upgrade_cuts_nothing_and_the_old_version_never_runs_again() -> Result<()> {
    let (mut proxy, mut device) = running_old()?;
    reload(&proxy, &[OLD, NEW])?;
    run(&device, NEW)?;
    reload(&proxy, &[NEW])?;
    proxy.expect("retired 1 of the programs that it has run")?;
    proxy.expect("attested: release a, 5 entries")?;
    assert_eq!(proxy.json("status pump")?["openings"], 1);

    // From here on the evidence needs no former list.
    for words in ["--device pump --export evidence", "verify evidence"] {
        let (passes, said) = attest(&proxy, words)?;
        let old = format!("entry 2, /bin/app (sha256 {}),", "05".repeat(32));
        let line = format!("{old} was retired by the proxy at entry 4");
        assert!(passes && said.contains(&line), "{said}");
    }
    proxy.start()?;
    device.reconnect(proxy.address)?;
    proxy.expect("admitted")?;
    proxy.run("quarantine pump")?;
    proxy.run("release pump")?;
    proxy.expect("admitted")?;
    assert_eq!(retired(&device), [OLD]);

    run(&device, OLD)?;
    expect_blame(&mut proxy, 5, OLD)?;
    proxy.run("release pump")?;
    expect_blame(&mut proxy, 5, OLD)?;
    let (passes, said) = attest(&proxy, "--device pump")?;
    assert!(!passes && said.contains("failed: entry 5"), "{said}");
    Ok(())
}

#[test]
fn a_device_that_was_away_is_judged_by_each_list_that_it_missed() -> Result<()> {
    let (mut proxy, mut device) = running_old()?;
    device.hang_up();
    reload(&proxy, &[OLD, NEW])?;
    device.lock().state.measure("/bin/app", NEW);

    // The lists survive in a backup, and the last change is made while no proxy runs.
    proxy.run("backup backup.db")?;
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    fs::copy(proxy.folder().join("backup.db"), database(&proxy))?;
    allow(&proxy, &[NEWER])?;
    proxy.start()?;
    device.reconnect(proxy.address)?;
    proxy.expect("retired 2 of the programs")?;
    proxy.expect("admitted")?;
    assert_eq!(retired(&device), [OLD, NEW]);

    // The database keeps no list that it has no more use for.
    device.hang_up();
    reload(&proxy, &[NEWER, UNKNOWN])?;
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    let stored = rusqlite::Connection::open(database(&proxy))?;
    let count = stored.query_row("SELECT count(*) FROM lists", [], |row| row.get::<_, u32>(0))?;
    assert_eq!(count, 2);

    stored.execute(
        "UPDATE lists SET contents = replace(contents, '07', '05')",
        [],
    )?;
    let error = proxy.start().unwrap_err().to_string();
    assert!(error.contains("is damaged (in the list"), "{error}");
    Ok(())
}

#[test]
fn a_former_list_excuses_neither_an_unknown_program_nor_a_later_run() -> Result<()> {
    let (mut proxy, mut device) = running_old()?;
    device.hang_up();
    device.lock().state.measure("/bin/app", UNKNOWN);
    reload(&proxy, &[NEW])?;
    device.reconnect(proxy.address)?;
    expect_blame(&mut proxy, 3, UNKNOWN)?;

    // The first quote has ended the former list, though it did not pass.
    device.lock().state.measure("/bin/app", OLD);
    reload(&proxy, &[NEW, UNKNOWN])?;
    proxy.start()?;
    device.reconnect(proxy.address)?;
    proxy.run("release pump")?;
    expect_blame(&mut proxy, 4, OLD)?;
    assert_eq!(retired(&device), [0_u8; 0]);
    Ok(())
}

#[test]
fn a_former_list_holds_only_for_a_board_that_was_up_before_it_left() -> Result<()> {
    for (uptime_ms, line) in [(3_600_000, "admitted"), (0, "entry 2, /bin/app")] {
        let mut proxy = Proxy::new()?;
        let identity = proxy.provision("pump")?;
        proxy.configure(&format!("{DEFAULTS}allow = 'allow'\n{}", entry("pump")))?;
        allow(&proxy, &[OLD])?;
        proxy.start()?;
        reload(&proxy, &[NEW])?;
        let mut device = Simulated::boot(&identity, 1)?;
        device.state.uptime_ms = uptime_ms;
        device.state.measure("/bin/app", OLD);
        let _device = Running::connect(device, proxy.address)?;
        proxy.expect(line)?;
    }
    Ok(())
}

#[test]
fn a_list_in_reference_values_is_retired_in_the_same_way() -> Result<()> {
    let (mut proxy, device) = running_old()?;
    proxy.configure(&format!("{DEFAULTS}{}", entry("pump")))?;
    for (program, line) in [(OLD, "attested"), (NEW, "retired 1 of the programs")] {
        let reference = Reference {
            allowed: Some(AllowList::parse(&list(&[program]))?),
            ..device::reference(1)
        };
        fs::write(proxy.folder().join("a.reference"), reference.encode())?;
        proxy.run("reload")?;
        proxy.expect(line)?;
    }
    proxy.expect("attested")?;
    assert_stands(&proxy, "pump", "admitted", true);
    assert_eq!(retired(&device), [OLD]);
    Ok(())
}

#[test]
fn a_device_that_cannot_retire_a_program_is_cut_and_the_cause_is_named() -> Result<()> {
    let (mut proxy, device) = running_old()?;
    device.lock().state.is_old = true;
    reload(&proxy, &[NEW])?;
    let line = expect_blame(&mut proxy, 2, OLD)?;
    assert!(line.ends_with("too old to retire it"), "{line}");
    proxy.run("release pump --restart")?;
    proxy.expect("admitted").map(drop)
}

#[test]
fn an_exclude_that_only_the_proxy_has_makes_a_device_list_each_path_before_it_is_admitted()
-> Result<()> {
    for is_old in [false, true] {
        let mut proxy = Proxy::new()?;
        let identity = proxy.provision("pump")?;
        let reference = Reference {
            omitted: Some(Omission::AllowListEnforcement.into()),
            ..device::reference(1)
        };
        fs::write(proxy.folder().join("a.reference"), reference.encode())?;
        let policy = r#"{"digests": {}, "excludes": ["/scratch/"]}"#;
        fs::write(proxy.folder().join("allow"), policy)?;
        proxy.configure(&format!("{DEFAULTS}allow = 'allow'\n{}", entry("pump")))?;
        proxy.start()?;
        let mut device = Simulated::boot(&identity, 1)?;
        device.state.is_old = is_old;
        device.state.measure("/scratch/app", UNKNOWN);
        let device = Running::connect(device, proxy.address)?;
        if is_old {
            proxy.expect("too old to list each path")?;
        }
        proxy.expect("admitted")?;
        let requests = device.lock().state.requests.clone();
        assert!(requests.contains(&ManagementRequest::ListEachPath));
        run(&device, UNKNOWN)?;
        expect_blame(&mut proxy, 3, UNKNOWN)?;
    }
    Ok(())
}
