//! The database: under `kill -9`, on a full disk, after a stop, and when it is lost.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use bartizan_abi::identity::Identity;
use bartizan_fakes::device::{FINDING, Running, Simulated};
use bartizan_harness::namespace;
use bartizan_harness::proxy::{Proxy, eventually};
use bartizan_process::command;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::webhooks::{take_post, webhook};
use crate::{DEFAULTS, admitted, assert_stands, entry};

/// The size of a page of the database.
const PAGE: u64 = 4096;

/// Where the database of `proxy` is.
pub fn database(proxy: &Proxy) -> PathBuf {
    proxy.folder().join("state/db")
}

/// Leaves `proxy` a state folder with nothing but a copy of `file` as its database, as on a new
/// host.
pub fn move_to_new_host(proxy: &Proxy, file: &Path) -> Result<()> {
    let bytes = fs::read(file)?;
    let folder = proxy.folder().join("state");
    fs::remove_dir_all(&folder)?;
    fs::create_dir(&folder)?;
    Ok(fs::write(database(proxy), bytes)?)
}

/// The names in `folder`.
pub fn listing(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.push(entry?.file_name().display().to_string());
    }
    names.sort();
    Ok(names)
}

/// SQLite names its own files `db-journal`, `db-wal` and `db-shm`.
pub fn assert_has_no_journal(proxy: &Proxy) -> Result<()> {
    let names = listing(&proxy.folder().join("state"))?;
    assert!(
        !names.iter().any(|name| name.starts_with("db-")),
        "{names:?}"
    );
    Ok(())
}

/// A proxy with `pump` admitted, `fan` quarantined, and `valve`, whose identity this is, yet to
/// boot. Its file has these further lines at the `top`.
pub fn small_fleet(top: &str) -> Result<(Proxy, Running, Identity)> {
    let mut proxy = Proxy::new()?;
    let names = ["pump", "fan", "valve"];
    let [pump, _, valve] = names.map(|name| proxy.provision(name).unwrap());
    proxy.configure(&format!("{top}{DEFAULTS}{}", names.map(entry).concat()))?;
    proxy.start()?;
    let pump = proxy.boot(&pump)?;
    proxy.expect("pump: admitted")?;
    proxy.run("quarantine fan --reason=stolen")?;
    Ok((proxy, pump, valve))
}

/// A way to lose a database, and what a running proxy then says of it.
type Mishap = (&'static str, fn(&Path) -> std::io::Result<()>);

const MISHAPS: [Mishap; 8] = [
    ("has been deleted", |path| fs::remove_file(path)),
    ("has been deleted", |path| {
        // A rename, since the proxy may put its marker back while the folder is being emptied.
        let folder = path.parent().unwrap();
        fs::rename(folder, folder.with_file_name("gone"))
    }),
    ("has been replaced", |path| {
        fs::write(path.with_extension("other"), [7; 5000])?;
        fs::rename(path.with_extension("other"), path)
    }),
    ("has been cut short", |path| edit(path)?.set_len(0)),
    ("has been cut short", |path| edit(path)?.set_len(2 * PAGE)),
    ("has been cut short", |path| {
        edit(path)?.set_len(path.metadata()?.len() - 1)
    }),
    ("is damaged", |path| edit(path)?.write_all_at(&[0; 100], 0)),
    // The index of events, which a start has no other reason to read.
    ("is damaged", |path| {
        edit(path)?.write_all_at(&[0xFF; 100], 6 * PAGE)
    }),
];

fn edit(path: &Path) -> std::io::Result<File> {
    File::options().write(true).open(path)
}

/// Returns the error.
#[track_caller]
fn assert_refuses_to_start(proxy: &mut Proxy) -> String {
    let before = fs::read(database(proxy)).ok();
    let error = proxy.start().expect_err("it has started").to_string();
    assert!(
        error.contains("Put a backup in its place") && error.contains("to start afresh"),
        "{error}"
    );
    assert!(fs::read(database(proxy)).ok() == before);
    error
}

#[test]
fn after_a_stop_or_a_kill_the_one_file_has_every_quarantine() -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
        let (mut proxy, _pump, _) = small_fleet("")?;
        assert_eq!(proxy.stop(signal)?.success(), signal != Signal::SIGKILL);
        assert_has_no_journal(&proxy)?;
        move_to_new_host(&proxy, &database(&proxy))?;
        proxy.start()?;
        assert_stands(&proxy, "fan", "quarantined", false);
    }
    Ok(())
}

#[test]
fn a_database_lost_under_a_running_proxy_opens_no_gate_and_loses_no_quarantine() -> Result<()> {
    for (fate, mishap) in MISHAPS {
        let (hook, key) = webhook()?;
        let (mut proxy, pump, valve) = small_fleet(&key)?;
        mishap(&database(&proxy))?;

        // Nothing is being written, so the proxy has to notice by itself.
        let line = proxy.expect("no gate will open")?;
        assert!(
            line.contains(fate) && line.contains("backup FILE"),
            "{line}"
        );
        while !take_post(&hook, 204)?.to_string().contains(fate) {}
        for command in ["status", "status fan", "report fan"] {
            let text = proxy.run(command)?;
            assert!(
                text.contains("no gate will open") && text.contains(fate),
                "{text}"
            );
        }
        for (path, text) in [
            ("", fate),
            ("devices/fan", fate),
            ("metrics", "bartizan_storage_failing 1"),
        ] {
            let (_, body) = proxy.http(&format!("GET /{path}"), &proxy.bearer()?)?;
            assert!(body.contains(text), "{body}");
        }

        let _valve = proxy.boot(&valve)?;
        proxy.expect("valve: not stored yet: admitted")?;
        assert_stands(&proxy, "valve", "admitted", false);
        assert!(proxy.run("release fan").is_err());
        assert_stands(&proxy, "pump", "admitted", true);
        pump.send(Simulated::tamper)?;
        proxy.expect("pump: not stored yet: quarantined")?;
        assert_stands(&proxy, "pump", "quarantined", false);
        let contents = proxy.json("backup saved")?;
        assert_eq!(contents["quarantined"], 2);
        // A file that has only lost its name can still be read.
        assert_eq!(
            contents["gap"].is_null(),
            fate.contains("deleted") || fate.contains("replaced")
        );

        assert_eq!(proxy.stop(Signal::SIGTERM)?.code(), Some(1));
        proxy.expect("the database does not hold the whole state")?;
        assert!(assert_refuses_to_start(&mut proxy).contains("db.rescued"));
        for file in ["saved", "state/db.rescued"] {
            fs::rename(proxy.folder().join(file), database(&proxy))?;
            proxy.start()?;
            assert_stands(&proxy, "fan", "quarantined", false);
            assert_stands(&proxy, "pump", "quarantined", false);
            proxy.kill();
        }
    }
    Ok(())
}

#[test]
fn a_database_that_is_touched_or_comes_back_is_used_and_an_older_copy_is_not() -> Result<()> {
    let (mut proxy, _pump, _) = small_fleet("")?;
    let path = database(&proxy);
    let older = fs::read(&path)?;
    edit(&path)?.set_modified(std::time::UNIX_EPOCH)?;
    proxy.run("quarantine valve")?;

    fs::rename(&path, path.with_extension("aside"))?;
    proxy.expect("has been deleted or moved")?;
    fs::rename(path.with_extension("aside"), &path)?;
    proxy.expect("the database can be written again")?;
    proxy.run("quarantine pump")?;

    edit(&path)?.write_all_at(&older, 0)?;
    proxy.expect("no gate will open")?;
    assert_eq!(proxy.json("backup saved")?["quarantined"], 3);
    // The events cannot be read now, and an earlier backup may be the last place that has them.
    let error = proxy.run("backup saved").unwrap_err().to_string();
    assert!(
        error.contains("has events that this one would lack"),
        "{error}"
    );
    Ok(())
}

#[test]
fn no_restart_forgets_a_quarantine_that_the_database_lacks() -> Result<()> {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (mut proxy, pump, _) = small_fleet("")?;
        let path = database(&proxy);
        // An older copy takes the database's place. It is sound, so the next start opens it.
        proxy.run("backup older")?;
        proxy.run("quarantine valve --reason=stored")?;
        fs::rename(proxy.folder().join("older"), &path)?;
        proxy.expect("has been replaced")?;
        pump.send(Simulated::tamper)?;
        proxy.expect("pump: not stored yet: quarantined")?;
        assert_stands(&proxy, "pump", "quarantined", false);
        assert!(!proxy.stop(signal)?.success());

        proxy.start()?;
        for (name, cause) in [
            ("pump", FINDING),
            ("valve", "by an operator: stored"),
            ("fan", "by an operator: stolen"),
        ] {
            assert_stands(&proxy, name, "quarantined", false);
            assert_eq!(proxy.json(&format!("status {name}"))?["cause"], cause);
        }
        assert!(proxy.run("events pump")?.contains("restored a quarantine"));

        // From here on the database has them, and nothing undoes a release.
        proxy.run("release valve")?;
        proxy.start()?;
        assert_stands(&proxy, "valve", "waiting", false);
        assert_stands(&proxy, "pump", "quarantined", false);
    }
    Ok(())
}

#[test]
fn a_database_lost_between_runs_is_no_fresh_start_until_the_operator_says_so() -> Result<()> {
    let (mut proxy, _pump, _) = small_fleet("")?;
    proxy.stop(Signal::SIGTERM)?;
    let path = database(&proxy);
    let whole = fs::read(&path)?;

    let field = memchr::memmem::find(&whole, br#""quarantine":{"#).unwrap();
    edit(&path)?.write_all_at(b"Q", field as u64 + 1)?;
    assert!(assert_refuses_to_start(&mut proxy).contains("fan"));
    // Without its folder, nothing is left to tell of a database.
    for (_, mishap) in MISHAPS.iter().skip(2).chain(&MISHAPS[..1]) {
        fs::write(&path, &whole)?;
        mishap(&path)?;
        assert_refuses_to_start(&mut proxy);
    }

    assert!(assert_refuses_to_start(&mut proxy).contains("move away state/.db.used"));
    fs::remove_file(path.with_file_name(".db.used"))?;
    proxy.start()?;
    assert_stands(&proxy, "fan", "waiting", false);
    Ok(())
}

#[test]
fn a_first_start_that_is_killed_blocks_no_second() -> Result<()> {
    let mut proxy = Proxy::new()?;
    proxy.configure("")?;
    let program = bartizan_harness::binary("bartizan-proxy", "bartizan-proxy")?;
    let folder = proxy.folder().join("state");
    for shift in 4..16 {
        let mut first = Command::new(&program);
        first.args(["serve", "--config", "proxy.toml"]);
        let mut first = first
            .current_dir(proxy.folder())
            .stdout(Stdio::null())
            .spawn()?;
        while !folder.exists() && first.try_wait()?.is_none() {
            std::thread::yield_now();
        }
        // This picks the moment, and waits for nothing.
        std::thread::sleep(Duration::from_micros(1 << shift));
        first.kill()?;
        first.wait()?;

        proxy.start()?;
        assert_eq!(proxy.json("status")?["storage_error"], Value::Null);
        proxy.kill();
        fs::remove_dir_all(&folder)?;
        fs::remove_file(proxy.folder().join("token"))?;
    }
    Ok(())
}

#[test]
fn a_kill_at_any_moment_loses_no_logged_event_and_frees_no_device() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let mut random = fastrand::Rng::with_seed(10);
    let names = Vec::from_iter((0..12).map(|number| format!("d{number}")));
    let identities = Vec::from_iter(names.iter().map(|name| proxy.provision(name).unwrap()));
    proxy.configure(&format!(
        "log = 'json'\n{DEFAULTS}{}",
        String::from_iter(names.iter().map(|name| entry(name)))
    ))?;
    for identity in &identities {
        proxy.start()?;
        let device = proxy.boot(identity)?;
        proxy.expect("admitted")?;
        device.send(Simulated::tamper)?;
        // However slow the host is, one finding is logged.
        if std::ptr::eq(identity, &identities[0]) {
            proxy.expect("quarantined")?;
        } else {
            std::thread::sleep(Duration::from_micros(1 << random.u32(6..17)));
        }
        proxy.kill();
    }

    let logged = Vec::from_iter(
        proxy
            .log()
            .iter()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    proxy.start()?;
    let stored = proxy.json("events --limit=10000")?;
    let stored = BTreeSet::from_iter(stored.as_array().unwrap().iter().map(Value::to_string));
    let about_devices = Vec::from_iter(logged.iter().filter(|event| event["device"].is_string()));
    assert!(
        about_devices
            .iter()
            .any(|event| event["kind"] == "quarantined")
    );
    assert!(
        about_devices
            .iter()
            .all(|event| stored.contains(&event.to_string()))
    );
    // One whose finding was never stored has hidden it by cutting the power, and gains nothing.
    for (name, identity) in names.iter().zip(&identities) {
        let _device = proxy.boot(identity)?;
        eventually("a heartbeat", || {
            Ok((proxy.json(&format!("status {name}"))?["heartbeats"] != 0).then_some(()))
        })?;
        assert_stands(&proxy, name, "quarantined", false);
    }
    Ok(())
}

#[test]
fn only_the_latest_events_are_kept() -> Result<()> {
    let (proxy, _, _device) = admitted("retention = 100\n", "")?;
    let header = proxy.bearer()?;
    for _ in 0..110 {
        assert_eq!(
            proxy
                .http("POST /api/v1/devices/pump/quarantine", &header)?
                .0,
            200
        );
    }
    assert_eq!(
        proxy.json("events --limit=1000")?.as_array().map(Vec::len),
        Some(100)
    );
    assert_stands(&proxy, "pump", "quarantined", false);
    Ok(())
}

fn fill(proxy: &Proxy, disk: &Path) -> Result<()> {
    // A read waits for the commit in hand, whose journal would give its space back later.
    proxy.run("events")?;
    assert!(fs::write(disk.join("filler"), vec![0; 1 << 20]).is_err());
    Ok(())
}

fn on_a_full_disk() -> Result<()> {
    let mut proxy = Proxy::new()?;
    let disk = proxy.folder().join("state");
    let names = ["pump", "fan", "valve"];
    fs::create_dir(&disk)?;
    command::output(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=1m", "none"])
            .arg(&disk),
    )?;
    let [pump, fan, valve] = names.map(|name| proxy.provision(name).unwrap());
    let (hook, key) = webhook()?;
    proxy.configure(&format!("{key}{DEFAULTS}{}", names.map(entry).concat()))?;
    // A first start with no room, or with room for a part of the database, blocks no later one.
    for room in [0, 3 * PAGE as usize] {
        fs::write(disk.join("filler"), vec![0; (1 << 20) - room])?;
        assert!(proxy.start().is_err());
        assert!(!database(&proxy).exists());
    }
    fs::remove_file(disk.join("filler"))?;
    proxy.start()?;
    let _pump = proxy.boot(&pump)?;
    proxy.expect("pump: admitted")?;
    let fan = proxy.boot(&fan)?;
    proxy.expect("fan: admitted")?;

    fill(&proxy, &disk)?;
    fan.send(Simulated::tamper)?;
    proxy.expect("the database cannot be written, so no gate will open")?;
    let is_alarm = |post: Value| post.to_string().contains("cannot be written");
    while !is_alarm(take_post(&hook, 204)?) {}
    let _valve = proxy.boot(&valve)?;
    proxy.expect("valve: not stored yet: admitted")?;
    assert_stands(&proxy, "valve", "admitted", false);
    assert_stands(&proxy, "fan", "quarantined", false);
    assert_stands(&proxy, "pump", "admitted", true);
    assert!(
        proxy
            .run("release fan")
            .unwrap_err()
            .to_string()
            .contains("nothing was done")
    );
    assert!(
        proxy
            .http("GET /metrics", &proxy.bearer()?)?
            .1
            .contains("bartizan_storage_failing 1")
    );
    assert_eq!(proxy.json("backup saved")?["quarantined"], 1);
    let before = listing(&disk)?;
    assert!(proxy.run("backup state/saved").is_err());
    // The proxy's next try may have begun a journal.
    assert!(
        listing(&disk)?
            .iter()
            .all(|name| before.contains(name) || name == "db-journal")
    );

    fs::remove_file(disk.join("filler"))?;
    proxy.expect("the database can be written again")?;
    assert_stands(&proxy, "valve", "admitted", true);
    proxy.start()?;
    assert_stands(&proxy, "fan", "quarantined", false);

    fill(&proxy, &disk)?;
    assert!(proxy.run("quarantine valve").is_err());
    assert_eq!(proxy.stop(Signal::SIGTERM)?.code(), Some(1));
    proxy.expect("The changes since are lost")?;

    // The quarantine is not among them, though there was no room even for its cause.
    proxy.start()?;
    assert_stands(&proxy, "valve", "quarantined", false);
    proxy.expect("the database cannot be written")?;
    fs::remove_file(disk.join("filler"))?;
    proxy.expect("the database can be written again")?;
    assert!(proxy.stop(Signal::SIGTERM)?.success());
    assert_eq!(listing(&disk)?, [".db.used", "db", "webhook.secret"]);
    proxy.start()?;
    assert_stands(&proxy, "valve", "quarantined", false);
    proxy.kill();
    command::output(Command::new("umount").arg(disk)).map(drop)
}

#[test]
fn a_full_disk_is_reported_and_opens_no_gate() -> Result<()> {
    namespace::test(Proxy::new, on_a_full_disk)
}
