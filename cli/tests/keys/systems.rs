//! What a system file's `[keys]` makes `check`, `image` and `run` accept.

use bartizan_abi::integrity::VERSION;

use crate::rig::{DEVELOPMENT, Folder, RELEASE, elf};

#[test]
fn check_says_which_keys_are_trusted() {
    let folder = Folder::new();
    folder.run("key rotate keys");
    folder.run("key revoke keys --key current");
    let ids = folder.listed("signing", "id");
    let retired = format!("{} (retired)", ids[0]);
    let current = format!("{} (current)", ids[2]);
    let words = [
        "development: not for",
        "the development key",
        &retired,
        &ids[1],
        &current,
    ];
    for (keys, expected) in [
        ("", [true, true, false, false, false]),
        (DEVELOPMENT, [true, true, true, false, true]),
        (RELEASE, [false, false, true, false, true]),
    ] {
        folder.system("mine.elf", keys);
        let summary = folder.run("check my.toml");
        assert_eq!(
            words.map(|word| summary.contains(word)),
            expected,
            "{summary}"
        );
    }
}

#[test]
fn a_release_refuses_the_development_key_and_what_it_signed() {
    let folder = Folder::new();
    folder.system("mine.elf", "[keys]\nrelease = true");
    folder.refuses("check my.toml", "cannot use the development key");
    folder.system("mine.elf", "[keys]\nring = 'keys'");
    folder.refuses("check my.toml", "has no `release`");

    folder.run("payload sign mine.elf --version 1 --development");
    folder.system("mine.payload", DEVELOPMENT);
    folder.run("check my.toml");
    folder.system("mine.payload", RELEASE);
    folder.refuses("check my.toml", "signed by the development key");
}

#[test]
fn nothing_that_a_revoked_key_signed_is_packed() {
    let folder = Folder::new();
    let id = &folder.listed("signing", "id")[0];
    folder.run("payload sign mine.elf --version 1 --ring keys");
    folder.run("key revoke keys --key current");
    folder.system("mine.payload", RELEASE);
    folder.refuses("pack my.toml", "was revoked");
    folder.system("mine.elf", &format!("{RELEASE}[policy]\nkey = '{id}'"));
    folder.refuses("pack my.toml", "was revoked");
}

#[test]
fn a_signed_kernel_integrity_is_known_by_its_name() {
    let folder = Folder::new();
    folder.write("any.elf", elf(b"kernel-integrity", VERSION.into()));
    folder.run("payload sign any.elf --version 1 --development");
    let summary = |payload: &str| {
        let text = format!(
            "board = 'qemu-virt'
             domain.linux = {{ role = 'base', kernel = 'debian:6.1', memory = '256MiB', cores = [0] }}
             monitor.m = {{ payload = '{payload}', watch = 'linux', core = 1 }}"
        );
        folder.write("my.toml", text);
        folder.run("check my.toml").replace(payload, "")
    };
    assert_eq!(summary("any.payload"), summary("kernel-integrity"));

    // An earlier release's could not read the settings, and so would never take a reference.
    folder.write("old.elf", elf(b"kernel-integrity", 2));
    folder.run("payload sign old.elf --version 1 --development");
    folder.run("payload verify old.payload --development");
    folder.write(
        "my.toml",
        folder
            .text("my.toml")
            .replace("kernel-integrity", "old.payload"),
    );
    folder.refuses("check my.toml", "`bartizan payload sign kernel-integrity`");
}

#[test]
fn a_card_takes_only_a_live_identity_of_its_fleet() {
    let folder = Folder::new();
    folder.run("key provision --development bench a");
    folder.run("key new other");
    folder.run("key provision other a");
    folder.run("key provision keys lost");
    folder.run("key revoke keys --device lost");
    folder.system("mine.elf", RELEASE);
    for (home, cause) in [
        ("bench/a", "a release takes no development identity"),
        ("other/devices/a", "another fleet"),
        ("keys/devices/lost", "was revoked"),
    ] {
        let identity = format!("{home}/device.id");
        folder.refuses(
            &format!("image my.toml -o given --identity {identity}"),
            cause,
        );
        folder.write("kept/keys/device.id", folder.read(&identity));
        folder.refuses("image my.toml -o kept", cause);
    }
    folder.run("key provision keys live");
    let open = std::os::unix::fs::PermissionsExt::from_mode(0o640);
    std::fs::set_permissions(folder.path("keys/devices/live/device.id"), open).unwrap();
    let command = "image my.toml -o given --identity keys/devices/live/device.id";
    folder.refuses(command, "open to other users");
}

#[test]
fn run_refuses_a_payload_that_no_proxy_would_send() {
    let folder = Folder::new();
    folder.system("mine.elf", "");
    folder.refuses("run my.toml --payload mine.payload", "needs a proxy");
}
