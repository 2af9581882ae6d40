//! What `run` and `image` say about a disk whose programs no allow-list has.
//!
//! They do not list the disk themselves. Linux can write to it, so what an intruder left there in one
//! run would be allowed in the next.

use std::path::Path;

use bartizan_pack::System;
use bartizan_process::progress;

/// Says how to list `disk`, if `system` judges Linux's programs and names no digest. `to_proxy` words
/// how a proxy is given the list at a path.
pub fn warn_if_unlisted(system: &System, disk: &Path, to_proxy: fn(&str) -> String) {
    if let Some(warning) = warning(system, disk, to_proxy) {
        progress("Warning", warning);
    }
}

fn warning(system: &System, disk: &Path, to_proxy: fn(&str) -> String) -> Option<String> {
    let measurement = system.measurement().filter(|it| it.programs.is_some())?;
    if !measurement.allowed.as_ref()?.digests.is_empty() {
        return None;
    }
    let mut list = disk.with_extension("sha256");
    if list == disk {
        list.add_extension("sha256");
    }
    let (fate, otherwise) = if measurement.enforces {
        ("will not start", String::new())
    } else {
        // Without a monitor there is no proxy to judge them.
        system.monitors().next()?;
        let otherwise = format!(", or {}", to_proxy(&quoted(&list)));
        ("will have the device quarantined", otherwise)
    };
    Some(format!(
        "the system allows only what its image carries, so other programs on {} {fate}. \
         List them:\n    bartizan attest allow-list {} > {}\n\
         Then name that file as `allow` in [measurement]{otherwise}",
        disk.display(),
        quoted(disk),
        quoted(&list),
    ))
}

/// A path as one word for a shell.
fn quoted(path: &Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    if text.chars().all(is_plain) {
        return text.into_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_disk_that_would_be_held_against_the_device_is_warned_of() {
        let list = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&list, "ab".repeat(32)).unwrap();
        let warning = |table: &str, disk: &str| {
            let text = format!(
                "board = 'qemu-virt'
                domain.linux = {{ role = 'base', kernel = 'debian:6.1', memory = '256MiB', cores = [0] }}
                monitor.kernel = {{ payload = 'kernel-integrity', watch = 'linux', core = 3 }}
                {table}"
            );
            let system = System::parse(&text, "system.toml").unwrap();
            warning(&system, Path::new(disk), |list| {
                format!("--proxy=--allow={list}")
            })
        };
        for table in [
            "",
            "measurement.judge = false",
            "measurement.programs = false",
            &format!("measurement.allow = {:?}", list.path()),
        ] {
            assert_eq!(warning(table, "root.img"), None, "{table}");
        }
        let judged = warning("[measurement]", "my root.img").unwrap();
        assert!(judged.contains("allow-list 'my root.img' > 'my root.sha256'\n"));
        assert!(judged.ends_with("--allow='my root.sha256'"));
        // The proxy's list cannot help here, and the command must not empty the disk.
        let enforced = warning("measurement.enforce = true", "a.sha256").unwrap();
        assert!(enforced.contains("> a.sha256.sha256\n") && !enforced.contains("proxy"));
    }
}
