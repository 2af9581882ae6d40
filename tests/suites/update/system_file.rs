//! A `[release]` that could not work is refused before anything is built.

use anyhow::Result;
use bartizan_harness::site::Site;
use bartizan_pack::System;

const SOUND: &str = "board = 'raspi4'
keys = { ring = 'ring', release = true }
release = { name = 'pump', version = 1 }
monitor.m = { payload = 'kernel-integrity', watch = 'linux', core = 3 }
domain.linux = { role = 'base', kernel = 'debian:6.1', memory = '256MiB', cores = [0] }";

#[test]
fn each_mistake_is_named() -> Result<()> {
    let site = Site::new("raspi4")?;
    let check = |text: &str| System::parse(text, site.path("a.toml"));
    check(SOUND)?;
    for (right, wrong, cause) in [
        (
            "release = true",
            "release = false",
            "trust only the keys of its own ring",
        ),
        ("version = 1", "version = 0", "starts at 1"),
        (
            "version = 1",
            "version = 1, security = 257",
            "only to security level 256",
        ),
        (
            "version = 1",
            "version = 1, deadline = '1s'",
            "from 10 s to 24 h",
        ),
        ("version = 1", "version = 1, root = 'nothing'", "cannot use"),
        (
            "version = 1",
            "version = 1, root_slot = '1GiB'",
            "no effect without `root`",
        ),
        (
            "version = 1",
            "version = 1, root = 'ring/ring.toml', root_slot = '1B'",
            "a root slot has from",
        ),
        ("'pump'", "'a pump'", "cannot name a system"),
        ("core = 3", "every = '1s'", "a `core` of its own"),
        (
            "[0]",
            "[0], devices = ['sd-unfiltered'], accept = { dma = ['sd-unfiltered'], boot_medium = ['sd-unfiltered'] }",
            "cannot have `sd-unfiltered` in a release",
        ),
        (
            "[0]",
            "[0], devices = ['firmware'], accept = { dma = ['firmware'], interference = ['firmware'] }",
            "cannot have `firmware` in a release",
        ),
    ] {
        let refusal = check(&SOUND.replace(right, wrong))
            .expect_err(wrong)
            .to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    Ok(())
}
