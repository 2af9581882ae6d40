//! Each command that writes, killed at its system calls and run on a full disk.
//!
//! Whatever it leaves is whole and consistent, and running it again finishes the job.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use bartizan_abi::identity::Identity;
use bartizan_fetch::host;
use bartizan_harness::{Result, namespace};
use bartizan_keys::keyring::{CURRENT, Keyring};
use bartizan_keys::proxy_key::Keys;
use bartizan_process::command;

use super::rig::{CARD, Folder};
use super::snapshot::{Entry, Snapshot};

/// The calls that change which files there are. A command is killed at every one of them.
const NAMING: &str = "?rename,?renameat,renameat2,?unlink,unlinkat,?rmdir,?symlink,symlinkat";
/// The other calls that change the disk. A command is killed at a few of them, by a fixed seed.
const WRITING: &str = "write,pwrite64,fsync,linkat,?mkdir,mkdirat,fallocate,ftruncate";
const SAMPLED: usize = 4;

/// The same input gives the same files. With each command go the files that must be of one release.
const REPEATABLE: [(&str, &[&str]); 9] = [
    ("init new.toml", &[]),
    ("pack c.toml -o a.img", &["a.img", "a.reference"]),
    (
        "payload sign firmware/probe --ring ring --version 2 -o probe.payload",
        &[],
    ),
    ("policy compile a.te", &[]),
    ("policy sign a.te --ring ring --version 2", &[]),
    ("install-agent root", &[]),
    (
        "image c.toml -o a.card --identity ring/devices/pump/device.id",
        &[CARD, "a.card/card.reference", "a.card/boot/bartizan.img"],
    ),
    ("update c.toml a.card/card.img", &[]),
    ("roll-back a.card/card.img", &[]),
];
/// These make fresh keys, or record the time.
const KEYED: [&str; 7] = [
    "key new fresh",
    "key provision ring gate valve",
    "key provision --development bench gate",
    "key rotate ring",
    "key rotate ring --device pump",
    "key revoke ring --key current",
    "key revoke ring --device pump",
];

/// A call, and which of its kind it is, from 1.
type Point = (String, usize);

/// Runs `words` under strace with `expression`, and returns its status and strace's log.
fn traced(folder: &Folder, words: &str, expression: &str) -> Result<(ExitStatus, String)> {
    let log = tempfile::NamedTempFile::new()?;
    let mut strace = host::tool("strace", "strace")?;
    strace.args(["-qq", "-e", expression, "-o"]).arg(log.path());
    strace
        .args(folder.arguments(words))
        .current_dir(folder.root());
    let status = strace.output()?.status;
    Ok((status, fs::read_to_string(log)?))
}

/// Runs `words` to its end, and returns where to kill it.
fn points(folder: &Folder, words: &str) -> Result<Vec<Point>> {
    let (status, log) = traced(folder, words, &format!("trace={NAMING},{WRITING}"))?;
    assert!(status.success(), "{words}: {status}\n{log}");
    let mut counts = BTreeMap::new();
    let mut points = Vec::new();
    for (call, arguments) in log.lines().filter_map(|line| line.split_once('(')) {
        let count = counts.entry(call).or_insert(0);
        *count += 1;
        let is_message =
            call == "write" && (arguments.starts_with("1,") || arguments.starts_with("2,"));
        if !is_message {
            points.push((call.to_owned(), *count));
        }
    }
    let is_naming = |(call, _): &Point| NAMING.split([',', '?']).any(|name| name == call);
    let (mut chosen, others): (Vec<_>, Vec<_>) = points.into_iter().partition(is_naming);
    chosen.extend(fastrand::Rng::with_seed(19).choose_multiple(others, SAMPLED));
    assert!(!chosen.is_empty(), "{words} wrote nothing");
    Ok(chosen)
}

/// Kills `words` as it enters the call at `point`.
fn kill(folder: &Folder, words: &str, (call, count): &Point) -> Result<()> {
    let (status, _) = traced(
        folder,
        words,
        &format!("inject={call}:signal=KILL:when={count}"),
    )?;
    assert_eq!(status.signal(), Some(9), "{words} at {call} {count}");
    Ok(())
}

fn assert_survives_kills(words: &str, together: &[&str]) -> Result<()> {
    let folder = Folder::new()?;
    let before = folder.snapshot()?;
    let points = points(&folder, words)?;
    let after = folder.snapshot()?;
    for point in points {
        before.restore(folder.root())?;
        kill(&folder, words, &point)?;
        let case = format!("{words}, killed at {point:?}");
        let left = folder.snapshot()?;
        let is_as = |then: &Snapshot, name: &str| then.0.get(name) == left.0.get(name);

        let mut orphans = 0;
        for name in left
            .differences(&before)
            .into_iter()
            .filter(|name| !is_as(&after, name))
        {
            if name.contains(".bartizan-unfinished-") {
                orphans += 1;
            } else if name == CARD && words.starts_with("update") {
                assert_eq!(folder.releases()?, "b-", "{case}");
            } else {
                let was_withdrawn = !left.0.contains_key(name)
                    && together.iter().skip(1).any(|other| *other == name);
                assert!(was_withdrawn, "{case}: {name} is neither old nor new");
            }
        }
        // A draft has a name only for the instant before its rename.
        assert!(
            orphans <= usize::from(point.0.starts_with("rename")),
            "{case}"
        );
        let present = || together.iter().filter(|name| left.0.contains_key(**name));
        let are_all = |then| present().all(|name| is_as(then, name));
        assert!(
            are_all(&before) || are_all(&after),
            "{case}: releases are mixed"
        );

        if !left.differences(&after).is_empty() {
            folder.run(words)?;
        }
        assert_eq!(folder.snapshot()?.differences(&after), [""; 0], "{case}");
    }
    Ok(())
}

#[test]
fn a_killed_command_leaves_old_or_new_files_and_a_retry_finishes() -> Result<()> {
    let mut commands = REPEATABLE
        .into_iter()
        .filter(|(words, _)| !words.contains("a.card"));
    commands.try_for_each(|(words, together)| assert_survives_kills(words, together))
}

#[test]
#[ignore = "slow"]
fn a_killed_command_leaves_a_card_that_boots_and_a_retry_finishes() -> Result<()> {
    let mut commands = REPEATABLE
        .into_iter()
        .filter(|(words, _)| words.contains("a.card"));
    commands.try_for_each(|(words, together)| assert_survives_kills(words, together))
}

/// Asserts that each ring has its current key, and that each identity has the entry that goes with it.
fn assert_keys_are_whole(folder: &Folder) -> Result<()> {
    for name in folder.snapshot()?.0.keys() {
        assert!(!name.contains(".bartizan-"), "{name} is left");
        if let Some(ring) = name.strip_suffix("ring.toml") {
            let ring = Keyring::open(&folder.path(ring))?;
            ring.secret_key(CURRENT)?;
            ring.fleet_key()?;
        }
        if let Some(home) = name
            .strip_suffix("device.id")
            .filter(|home| !home.contains("boot"))
        {
            let identity = Identity::decode(&folder.read(name)?)?;
            let public = hex::encode(bartizan_link::public_key(&identity.device_secret));
            let entry = String::from_utf8(folder.read(&format!("{home}proxy.key"))?)?;
            assert!(entry.contains(&public), "{name} has another's entry");
        }
    }
    Ok(())
}

#[test]
fn a_killed_key_command_is_made_wholly_or_not_at_all() -> Result<()> {
    let folder = Folder::new()?;
    fs::remove_dir_all(folder.path("a.card"))?;
    let before = folder.snapshot()?;
    let changes = || -> Result<usize> {
        let now = folder.snapshot()?;
        let is_file = |name: &&str| matches!(now.0.get(*name), Some(Entry::File { .. }));
        Ok(now.differences(&before).into_iter().filter(is_file).count())
    };
    for words in KEYED {
        before.restore(folder.root())?;
        let points = points(&folder, words)?;
        let whole = changes()?;
        for point in points {
            before.restore(folder.root())?;
            kill(&folder, words, &point)?;
            // Any command that locks the folder finishes the change or discards it.
            let place = words.split(' ').skip(2).find(|word| !word.starts_with('-'));
            folder.attempt(&format!("key list {}", place.unwrap()))?;
            if changes()? == 0 {
                folder.run(words)?;
            }
            assert_eq!(changes()?, whole, "{words}, killed at {point:?}");
            assert_keys_are_whole(&folder)?;
        }
    }
    Ok(())
}

#[test]
fn a_first_card_that_is_killed_while_its_keys_are_made_gets_both_on_the_retry() -> Result<()> {
    let folder = Folder::new()?;
    let system = "board = 'raspi4'\ndevice_tree = 'board.dtb'
                  domain.idle = { kernel = 'idle.bin', memory = '2MiB', cores = [0] }
                  monitor.m = { payload = 'firmware/probe', watch = 'idle', core = 1 }";
    folder.write("new.toml", system)?;
    let before = folder.snapshot()?;
    let points = points(&folder, "image new.toml")?;
    // The change is committed, and each of its two files is moved.
    for point in points
        .iter()
        .filter(|(call, _)| call.starts_with("rename"))
        .take(3)
    {
        before.restore(folder.root())?;
        kill(&folder, "image new.toml", point)?;
        folder.run("image new.toml")?;
        assert_keys_are_whole(&folder)?;
        Keys::load(&folder.path("new.card/keys/proxy.key"))?;
    }
    Ok(())
}

#[test]
fn a_full_disk_changes_nothing_and_blocks_no_retry() -> Result<()> {
    namespace::test(Folder::new, || {
        let disk = tempfile::tempdir()?;
        let mut mount = Command::new("mount");
        command::output(
            mount
                .args(["-t", "tmpfs", "-o", "size=24m", "small"])
                .arg(disk.path()),
        )?;
        let folder = Folder::within(disk.path())?;
        let before = folder.snapshot()?;
        let filler = disk.path().join("filler");
        let repeatable = REPEATABLE.map(|(words, _)| words);
        // `roll-back` writes only over a sector that is there.
        for words in repeatable
            .into_iter()
            .chain(KEYED)
            .filter(|words| !words.starts_with("roll"))
        {
            let mut has_failed = false;
            // Each try has eight times the room, and so gets further.
            for free in [0, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20] {
                let mut file = File::create(&filler)?;
                while file.write_all(&[1; 1 << 16]).is_ok() {}
                file.set_len(file.metadata()?.len().saturating_sub(free))?;
                let output = folder.attempt(words)?;
                if output.status.success() {
                    break;
                }
                has_failed = true;
                let said = String::from_utf8(output.stderr)?;
                assert!(
                    said.contains("No space left") && free < 16 << 20,
                    "{words}: {said}"
                );
                let left = folder.snapshot()?;
                let is_folder =
                    |name: &&str| matches!(left.0.get(*name), Some(Entry::Folder { .. }));
                let changed = left.differences(&before);
                assert!(
                    changed.iter().all(is_folder),
                    "{words}, with {free} bytes: {changed:?}"
                );
            }
            assert!(has_failed, "{words} needed no room");
            fs::remove_file(&filler)?;
            before.restore(folder.root())?;
        }
        drop(folder);
        command::output(Command::new("umount").arg(disk.path())).map(drop)
    })
}
