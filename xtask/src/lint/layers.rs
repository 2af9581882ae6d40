//! Which of the workspace's crates may use which, so that dependencies point one way.
//!
//! Every kind of dependency counts, those of tests and build scripts too. A crate is known by its
//! folder, and one that no row covers is refused.

use anyhow::{Context, Result, ensure};
use bartizan_workspace as workspace;
use cargo_metadata::camino::Utf8Path;

/// Folders, and the folders that their crates may use. A final `*` stands for any ending.
#[rustfmt::skip]
const MAY_USE: &[(&str, &str)] = &[
    ("abi",                                   ""),
    ("lib/* domain-scaler secure-pager",      "abi"),
    ("havc",                                  "abi tests/interleave"),
    ("secure-pager/*",                        "abi secure-pager"),
    ("hypervisor",                            "abi lib/* havc domain-scaler secure-pager tests/interleave"),
    ("boards/filters",                        "abi lib/devices"),
    ("boards/*",                              "abi hypervisor boards/filters"),
    ("monitor",                               "abi lib/* guests/client guests/support tests/fakes"),
    ("guests/*",                              "abi lib/* guests/client guests/support"),
    ("monitor-payloads/*",                    "abi lib/* guests/client guests/support monitor-payloads/payload"),
    ("agent",                                 "abi lib/* host/btf host/ebpf host/netlink host/program"),
    ("host/profile",                          "abi secure-pager"),
    ("host/*",                                "abi lib/* havc agent host/*"),
    ("cli proxy",                             "abi lib/* havc agent host/*"),
    ("tests/* xtask",                         "*"),
];

/// The crates of `host/`. Each may use only those before it.
const HOST_ORDER: &[&str] = &[
    "host/files",
    "host/process",
    "host/btf",
    "host/ebpf",
    "host/netlink",
    "host/program",
    "host/kernel-map",
    "host/attestation",
    "host/keys",
    "host/bundle",
    "host/proxy-api",
    "host/pack",
    "host/kit",
    "host/profile",
    "host/tracer",
    "host/workspace",
    "host/fetch",
    "host/initramfs",
    "host/sources",
    "host/parts",
    "host/card",
    "host/emulator",
];

/// Refuses the workspace if any of its dependencies points the wrong way.
pub fn check() -> Result<()> {
    let metadata = workspace::metadata()?;
    let folder = |path: &Utf8Path| {
        let folder = path.strip_prefix(&metadata.workspace_root);
        let folder = folder.with_context(|| format!("{path} is outside the workspace"))?;
        anyhow::Ok(folder.to_string())
    };
    let mut faults = Vec::new();
    for package in &metadata.packages {
        let user = folder(
            package
                .manifest_path
                .parent()
                .context("a manifest is in a folder")?,
        )?;
        let paths = package
            .dependencies
            .iter()
            .filter_map(|used| used.path.as_deref());
        let used = paths.map(folder).collect::<Result<Vec<_>>>()?;
        faults.extend(faults_of(&user, &used));
    }
    ensure!(
        faults.is_empty(),
        "{}; the tables are in {}",
        faults.join(", "),
        file!()
    );
    Ok(())
}

/// What is wrong with the crate in the folder `user`, which uses those in the folders `used`.
fn faults_of(user: &str, used: &[impl AsRef<str>]) -> Vec<String> {
    let place = |folder| HOST_ORDER.iter().position(|&listed| listed == folder);
    let is_listed = !user.starts_with("host/") || place(user).is_some();
    let row = MAY_USE.iter().find(|(folders, _)| covers(folders, user));
    let Some((_, allowed)) = row.filter(|_| is_listed) else {
        return vec![format!("{user} has no place among the layers")];
    };
    let mut faults = Vec::new();
    for used in used.iter().map(AsRef::as_ref) {
        let is_upwards = place(user)
            .zip(place(used))
            .is_some_and(|(user, used)| user < used);
        // A crate names itself to turn on a feature for its own tests.
        if used != user && (is_upwards || !covers(allowed, used)) {
            faults.push(format!("{user} may not use {used}"));
        }
    }
    faults
}

fn covers(patterns: &str, folder: &str) -> bool {
    patterns
        .split_whitespace()
        .any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => folder.starts_with(start),
            None => folder == pattern,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workspace_keeps_to_its_layers() -> Result<()> {
        check()
    }

    #[test]
    fn a_dependency_that_points_the_wrong_way_is_refused() {
        for (user, allowed, refused) in [
            ("abi", "abi", "lib/link"),
            ("lib/link", "abi", "lib/quote"),
            ("boards/raspi4", "hypervisor", "boards/qemu-virt"),
            ("monitor", "lib/link", "hypervisor"),
            ("agent", "host/program", "host/pack"),
            ("host/pack", "host/keys", "host/fetch"),
            ("host/emulator", "host/proxy-api", "proxy"),
            ("cli", "host/emulator", "proxy"),
            ("proxy", "host/keys", "cli"),
            ("hypervisor", "havc", "tests/harness"),
        ] {
            let fault = format!("{user} may not use {refused}");
            assert_eq!(faults_of(user, &[allowed, refused]), [fault]);
        }
    }

    #[test]
    fn a_crate_in_no_layer_is_refused() {
        for user in ["extras", "host/extras"] {
            let fault = format!("{user} has no place among the layers");
            assert_eq!(faults_of(user, &["abi"]), [fault]);
        }
    }
}
