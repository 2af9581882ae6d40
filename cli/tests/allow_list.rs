//! `bartizan attest allow-list` as a user meets it. `host/sources` tests each kind of source.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bartizan_card::disk;
use base64::prelude::*;

/// What `script` prints and says, and whether it succeeds. `$0` is the tool.
fn sh(folder: &Path, script: &str) -> Result<(String, String, bool)> {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, env!("CARGO_BIN_EXE_bartizan")]);
    let output = shell.current_dir(folder).output()?;
    Ok((
        String::from_utf8(output.stdout)?,
        String::from_utf8(output.stderr)?,
        output.status.success(),
    ))
}

#[test]
fn a_card_a_pipe_and_a_signed_policy_make_one_list_or_none() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let make = "mkdir root more; echo a > root/a; echo b > more/b; cp root/a more
                cd more; sha256sum a b | sed 's|  |  /|'";
    let (sums, ..) = sh(folder, make)?;

    let mut mke2fs = bartizan_fetch::host::tool("mke2fs", "e2fsprogs")?;
    mke2fs.args(["-q", "-t", "ext4", "-d", "root", "fs", "4M"]);
    assert!(mke2fs.current_dir(folder).output()?.status.success());
    let root = fs::read(folder.join("fs"))?;
    let mut slots = disk::write(&[("config.txt".into(), b"text".into())].into())?;
    disk::add_partitions(&mut slots, None, Some(root.len() as u64))?;
    let card = File::create(folder.join("card.img"))?;
    card.write_all_at(&slots[..8 << 20], 0)?;
    card.write_all_at(&root, slots.len() as u64)?;

    let digest = "ab".repeat(32);
    let sha1 = "12".repeat(20);
    let policy = serde_json::json!({
        "digests": { "/c": [format!("sha256:{digest}")], "/d": [sha1] },
        "excludes": ["/tmp/"],
    });
    let envelope = serde_json::json!({
        "payload": BASE64_STANDARD.encode(policy.to_string()),
        "payloadType": "application/vnd.keylime+json",
        "signatures": [],
    });
    fs::write(folder.join("policy"), envelope.to_string())?;

    let script = r#"tar -cz -C more . | "$0" attest allow-list policy card.img /dev/stdin"#;
    let (list, said, is_success) = sh(folder, script)?;
    assert!(is_success, "{said}");
    assert_eq!(list, format!("{sums}{digest}  /c\n"));
    let notes = [
        "policy: the signature of its DSSE envelope was not checked",
        "policy: not listed: its digests of other hashes than SHA-256 (1)",
        "policy: not listed: its excludes (1), which only a policy can hold",
        "card.img: partition 1: not listed: it is FAT, which is taken to hold boot files",
        "card.img: partition 2: not listed: it starts with zeros, and so has no file system",
        "card.img: partition 3: listed 1 file",
    ];
    assert_eq!(Vec::from_iter(said.lines()), notes);

    let (list, said, is_success) = sh(folder, r#""$0" attest allow-list root missing"#)?;
    assert!(said.contains("cannot use missing"), "{said}");
    assert!(!is_success && list.is_empty());
    Ok(())
}
