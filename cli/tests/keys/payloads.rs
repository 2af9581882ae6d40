//! `bartizan payload`.

use std::os::unix::fs::MetadataExt;

use bartizan_keys::keyring::Keyring;
use bartizan_pack::payload_image;
use serde_json::Value;

use crate::rig::{Folder, RELEASE, elf};

#[test]
fn verify_gives_the_reason_that_the_device_would() {
    let folder = Folder::new();
    folder.run("key new other");
    folder.run("payload sign mine.elf --version 1 --ring other -o foreign");
    folder.run("payload sign mine.elf --version 1 --development -o development");
    folder.run("payload sign mine.elf --version 1 --ring keys");
    let said = folder.run("payload verify mine.payload --ring keys");
    assert!(said.starts_with("mine version 1 ") && !said.contains("not decrypted"));
    folder.run("payload verify development --development");

    let mut file = folder.read("mine.payload");
    folder.write("cut", &file[..file.len() - 1]);
    folder.write("long", [&file[..], &[0; 512 << 10]].concat());
    file[120] ^= 1;
    folder.write("altered", file);
    let key = Keyring::open(&folder.path("keys"))
        .unwrap()
        .secret_key("current")
        .unwrap();
    let image = payload_image(&folder.read("mine.elf")).unwrap();
    folder.write("fleet", key.seal(&image, 1, &[7; _]).unwrap());
    for (file, cause) in [
        ("foreign", "a key that is not trusted"),
        ("development", "signed by the development key"),
        ("cut", "truncated"),
        ("long", "larger than"),
        ("altered", "has been altered"),
        ("fleet", "another fleet"),
        ("mine.elf", "not a signed payload"),
        ("keys", "not a regular file"),
    ] {
        folder.refuses(&format!("payload verify {file} --ring keys"), cause);
    }
}

#[test]
fn a_system_takes_its_own_payload_and_newer_ones_of_that_kind() {
    let folder = Folder::new();
    folder.write("other.elf", elf(b"other", 1));
    folder.write("changed.elf", elf(b"mine", 2));
    folder.run("payload sign mine.elf --version 5 --ring keys");
    for (own, version) in [("mine.payload", 5), ("mine.elf", 1)] {
        folder.system(own, RELEASE);
        for (source, version, cause) in [
            ("mine", version, None),
            ("mine", version + 1, None),
            ("changed", version, Some("no newer")),
            ("changed", 9, Some("reference")),
            ("other", 9, Some("no monitor of the system")),
        ] {
            folder.run(&format!(
                "payload sign {source}.elf --version {version} --ring keys -o new"
            ));
            let verify = "payload verify new --system my.toml";
            match cause {
                None => drop(folder.run(verify)),
                Some(cause) => folder.refuses(verify, cause),
            }
        }
    }
}

#[test]
fn sign_replaces_a_payload_in_one_step_and_nothing_else() {
    let folder = Folder::new();
    folder.write("firmware/kernel-integrity", elf(b"kernel-integrity", 1));
    let sign = |version| {
        folder.run(&format!(
            "payload sign kernel-integrity --firmware firmware --development --version {version}"
        ));
        folder
            .path("kernel-integrity.payload")
            .metadata()
            .unwrap()
            .ino()
    };
    assert_ne!(sign(1), sign(2));

    folder.write("my.te", "type hypervisor_t;");
    folder.run("policy sign my.te --ring keys --version 1");
    for (arguments, cause) in [
        ("mine.elf -o mine.elf", "is an input"),
        ("mine.elf -o my.signed", "something else"),
        ("kernel-integrity.payload", "signed already"),
        ("my.te", "not a payload"),
    ] {
        folder.refuses(
            &format!("payload sign {arguments} --development --version 3"),
            cause,
        );
    }
}

#[test]
fn inspect_needs_no_key_and_prints_no_control_character() {
    let folder = Folder::new();
    folder.write("odd.elf", elf(b"\x1B[2J\n\0\xFF", 3));
    folder.run("payload sign odd.elf --version 7 --development");
    let inspect = || -> Value {
        serde_json::from_str(&folder.run("payload inspect odd.payload --json")).unwrap()
    };
    let name = r"\x1b[2J\n\x00\xff";
    let object = inspect();
    assert!(object["name"] == name && object["version"] == 7 && object["reference_format"] == 3);
    assert!(object["development"] == true && object["damage"].is_null());
    for command in ["inspect odd.payload", "verify odd.payload --development"] {
        assert!(folder.run(&format!("payload {command}")).contains(name));
    }
    folder.write("odd.payload", &folder.read("odd.payload")[..150]);
    assert_eq!(inspect()["damage"], "it is truncated");
    folder.refuses("payload inspect odd.elf", "not a signed payload");
}
