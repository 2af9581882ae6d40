//! `bartizan policy`, and the system file's `[policy]`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use bartizan_abi::signed::{Unverified, purpose};
use tempfile::TempDir;

const SYSTEM: &str = r#"board = "qemu-virt"
[domain.linux]
role = "base"
kernel = "debian:6.1"
memory = "256MiB"
cores = [0, 1]
[domain.rtos]
kernel = "sample:sandbox"
memory = "4MiB"
cores = [2]
[domain.sandbox]
kernel = "sample:sandbox"
memory = "4MiB"
[channel.sandbox]
between = ["linux", "sandbox"]
[monitor.kernel]
payload = "kernel-integrity"
watch = "linux"
core = 3
"#;
const SAMPLE: &str = include_str!("../../havc/policies/sandbox.te");

struct Folder(TempDir);

impl Folder {
    /// Has `my.toml`, which ends with `more`, its derived policy `my.te`, and the ring `keys`.
    fn with(more: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("my.toml", SYSTEM);
        folder.write("my.te", &folder.run("policy show my.toml", 0));
        folder.run("key new keys", 0);
        folder.write("my.toml", &[SYSTEM, more].concat());
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: &str) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// All that it prints, having ended with `status`.
    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bartizan"));
        let output = command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}: {text}");
        text
    }

    #[track_caller]
    fn says(&self, arguments: &str, status: i32, parts: &[&str]) {
        let text = self.run(arguments, status);
        assert!(
            parts.iter().all(|part| text.contains(part)),
            "{arguments}: {text}"
        );
    }
}

#[test]
fn the_derived_policy_allows_what_the_system_needs_and_no_more() {
    let policy = Folder::with("").run("policy show my.toml", 0);
    assert_eq!(
        Vec::from_iter(
            policy
                .lines()
                .filter_map(|line| line.strip_prefix("allow "))
        ),
        [
            "linux_t pci_device_t:device map;",
            "kernel_t linux_t:memory read;",
            "kernel_t linux_t:memory protect;",
            "kernel_t linux_t:core inspect;",
            "kernel_t linux_t:domain status;",
            "kernel_t linux_t:domain message;",
            "linux_t kernel_t:domain notify;",
            "kernel_t kernel_payload_t:payload load;",
            "kernel_t hypervisor_t:security read_audit;",
            "kernel_t hypervisor_t:measurement quote;",
            "kernel_t hypervisor_t:security status;",
            "kernel_t linux_t:console use;",
            "kernel_t linux_t:domain restart;",
            "kernel_t rtos_t:domain status;",
            "kernel_t rtos_t:console use;",
            "kernel_t sandbox_t:domain status;",
            "kernel_t sandbox_t:console use;",
            "linux_t hypervisor_t:security status;",
            "linux_t rtos_t:domain status;",
            "linux_t sandbox_t:domain status;",
            "linux_t sandbox_t:console use;",
            "linux_t kernel_t:domain status;",
            "linux_t sandbox_t:core { lend reclaim };",
            "linux_t sandbox_t:domain { start restart load };",
            "linux_t sandbox_channel_t:channel { use ring };",
            "sandbox_t sandbox_channel_t:channel { use ring };",
        ]
    );
}

#[test]
fn a_query_gives_the_verdict_and_its_rules() {
    let folder = Folder::with("");
    folder.says(
        "policy query my.toml linux_t sandbox_t core lend",
        0,
        &["allowed (not logged)"],
    );
    folder.write("sample.te", SAMPLE);
    let line = SAMPLE
        .lines()
        .position(|line| line.starts_with("auditallow"))
        .unwrap();
    let cited = format!("sample.te:{line}: allow base_t untrusted_t:domain load;");
    folder.says(
        "policy query sample.te base_t untrusted_t domain load",
        0,
        &["(logged)", &cited],
    );
    folder.says(
        "policy query sample.te untrusted_t base_t memory read",
        3,
        &["denied", "neverallow"],
    );
    folder.says(
        "policy query sample.te base_t base_t core lnd",
        1,
        &["did you mean `lend`"],
    );
    folder.says(
        "policy query sample.te bsae_t base_t core lend",
        1,
        &["did you mean `base_t`"],
    );
}

#[test]
fn the_shipped_policy_fits_as_its_comment_says_and_resists_loosening() {
    let recipe = SAMPLE.lines().filter_map(|line| line.strip_prefix("#   "));
    let folder = Folder::with(&String::from_iter(recipe.map(|line| format!("{line}\n"))));
    let summary = folder.run("check my.toml", 0);
    assert!(
        summary.contains("sample:sandbox") && !summary.contains("denies"),
        "{summary}"
    );
    for rule in [
        "untrusted_t base_t:memory read",
        "any_sandbox trusted_channel_t:channel use",
        "trusted_t untrusted_channel_t:channel use",
        "base_t any_sandbox:domain load",
        "base_t hypervisor_t:security *",
    ] {
        folder.write("loose.te", &format!("{SAMPLE}allow {rule};\n"));
        let place = format!("loose.te:{}:1", SAMPLE.lines().count() + 1);
        folder.says(
            "policy compile loose.te",
            1,
            &["must never", "forbidden here", &place],
        );
    }
}

#[test]
fn what_a_policy_withholds_is_pointed_out() {
    let folder = Folder::with("[policy]\nfile = 'my.te'\n");
    let policy = String::from_utf8(folder.read("my.te")).unwrap();
    folder.write("my.te", &policy.replace("{ lend reclaim }", "lend"));
    for command in ["check my.toml", "policy compile my.te --system my.toml"] {
        folder.says(command, 0, &["denies", "linux_t sandbox_t:core reclaim"]);
    }
}

#[test]
fn a_mistake_in_the_system_file_or_its_policy_is_shown_where_it_is() {
    let folder = Folder::with("");
    folder.write("bad.te", "type a_t;\n\nallow a_t a_t:dor open;\n");
    folder.write("bare.te", "type hypervisor_t;");
    let twin = "[domain.pci_device]\nkernel = 'sample:sandbox'\nmemory = '4MiB'";
    for (more, parts) in [
        (
            "[policy]\nfile = 'bad.te'",
            ["no class `dor`", "bad.te:3:15"],
        ),
        ("[policy]\nfile = 'none.te'", ["cannot read", "my.toml:21"]),
        ("[policy]\nfile = '.'", ["not a regular file", "my.toml:21"]),
        (
            "[policy]\nfile = 'bare.te'",
            ["no type `linux_t`", "my.toml:2:"],
        ),
        (
            "[policy]\nfiel = 'my.te'",
            ["did you mean `file`", "my.toml:21"],
        ),
        ("[policy]\ncache = 100", ["100 entries", "my.toml:21"]),
        (
            "[policy]\nquarantine = ['linxu']",
            ["did you mean `linux`", "my.toml:21"],
        ),
        (
            "[policy]\nkey = 'current'",
            ["the system has none", "my.toml:21"],
        ),
        (
            "[policy]\nkey = 'curent'\n[keys]\nring = 'keys'\nrelease = false",
            ["did you mean `current`", "my.toml:21"],
        ),
        (
            "[policy.types]\ndomain.rots = 'a_t'",
            ["did you mean `rtos`", "my.toml:21"],
        ),
        (
            "[policy.types]\ndomain.rtos = 'a; b'",
            ["cannot name a type", "my.toml:21"],
        ),
        (twin, ["`pci_device_t`, which is taken", "[policy.types]"]),
    ] {
        folder.write("my.toml", &[SYSTEM, more].concat());
        folder.says("check my.toml", 1, &parts);
    }
}

#[test]
fn text_and_its_table_sign_alike_and_only_for_the_right_system() {
    let folder = Folder::with(
        "[policy]\nkey = 'current'\nversion = 4\n[keys]\nring = 'keys'\nrelease = false",
    );
    folder.run("policy compile my.te", 0);
    folder.run("policy sign my.te --version 5 --system my.toml", 0);
    folder.run("policy sign my.bin --ring keys --version 5 -o again", 0);
    let signed = folder.read("my.signed");
    assert_eq!(signed, folder.read("again"));
    let file = Unverified::split(&signed, purpose::POLICY).unwrap();
    assert_eq!(
        (file.body, file.header.version.get()),
        (&folder.read("my.bin")[..], 5)
    );

    folder.run("key new other", 0);
    fs::write(folder.path("cut.bin"), &file.body[..file.body.len() - 4]).unwrap();
    for (arguments, cause) in [
        (
            "my.te --ring keys --version 4 --system my.toml",
            "version 4",
        ),
        (
            "my.te --ring other --key current --version 5 --system my.toml",
            "not the `key`",
        ),
        (
            "my.te --ring keys --key development --version 5",
            "has no key",
        ),
        ("cut.bin --ring keys --version 5", "damaged"),
        ("my.signed --ring keys --version 6", "signed already"),
    ] {
        folder.says(&format!("policy sign {arguments}"), 1, &[cause]);
    }
}

#[test]
fn no_key_or_source_is_ever_overwritten() {
    let folder = Folder::with("");
    let contents = || ["keys/fleet.key", "my.te"].map(|name| folder.read(name));
    let before = contents();
    folder.says("policy compile my.te -o my.te", 1, &["is an input"]);
    folder.says(
        "policy sign my.te --ring keys --version 1 -o keys/fleet.key",
        1,
        &["holds keys"],
    );
    assert_eq!(contents(), before);
}
