//! Making and listing a ring, and its signing keys.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use bartizan_abi::payload::DEVELOPMENT_FLEET_KEY;
use bartizan_keys::keyring::fingerprint;
use bartizan_keys::signing::SecretKey;
use bartizan_keys::stored::Public;

use crate::rig::{Folder, RELEASE};

const SIGN: &str = "payload sign mine.elf --version 1 --ring keys";

#[test]
fn a_ring_is_private_and_its_list_shows_no_secret() {
    let folder = Folder::new();
    for command in ["provision keys a", "rotate keys", "rotate keys --device a"] {
        folder.run(&format!("key {command}"));
    }
    let shown = folder.run("key list keys") + &folder.run("key list keys --json");
    let mut secrets = 0;
    for (path, (mode, contents)) in folder.tree("keys") {
        assert_eq!(mode & 0o077, 0, "{path:?}");
        if let Some((_, secret)) = String::from_utf8_lossy(&contents).split_once("secret = \"") {
            assert!(!shown.contains(&secret[..16]), "{path:?}");
            secrets += 1;
        }
    }
    assert_eq!(secrets, 5);

    fs::create_dir(folder.path("empty")).unwrap();
    folder.run("key new empty");
    assert!(
        folder
            .tree("empty")
            .values()
            .all(|(mode, _)| mode & 0o077 == 0)
    );
}

#[test]
fn no_command_writes_over_a_key() {
    let folder = Folder::new();
    folder.run("key provision keys a");
    folder.system("mine.elf", RELEASE);
    let before = folder.tree("keys");
    folder.refuses("key new keys", "not empty");
    for file in before.keys().filter(|path| path.extension().is_some()) {
        let file = file.strip_prefix(folder.path("")).unwrap().display();
        folder.refuses(&format!("{SIGN} -o {file}"), "holds keys");
        folder.refuses(&format!("pack my.toml -o {file}"), "holds keys");
        folder.refuses(&format!("{SIGN} -o {file} --overwrite"), "holds keys");
    }
    assert!(folder.tree("keys") == before);
}

#[test]
fn a_retired_key_still_signs_and_a_revoked_one_does_not() {
    let folder = Folder::new();
    folder.run(SIGN);
    let first = folder.read("mine.payload");
    folder.run("key rotate keys");
    assert_eq!(folder.listed("signing", "state"), ["retired", "current"]);
    let ids = folder.listed("signing", "id");
    assert!(
        folder
            .run("payload verify mine.payload --ring keys")
            .contains(&ids[0])
    );
    folder.run(SIGN);
    assert!(folder.run("payload inspect mine.payload").contains(&ids[1]));
    folder.run(&format!("{SIGN} --key {}", ids[0]));
    assert_eq!(folder.read("mine.payload"), first);

    folder.run(&format!("key revoke keys --key {}", ids[0].to_uppercase()));
    folder.refuses(&format!("{SIGN} --key {}", ids[0]), "was revoked at 2");
    folder.refuses(
        "payload verify mine.payload --ring keys",
        "was revoked at 2",
    );
    folder.refuses("key revoke keys --key 0123", "has no key");

    folder.run("key revoke keys --key current");
    assert_eq!(
        folder.listed("signing", "state"),
        ["revoked", "revoked", "current"]
    );
    assert_eq!(
        fs::read_dir(folder.path("keys/signing")).unwrap().count(),
        3
    );
}

#[test]
fn rotations_at_once_lose_no_key_and_stop_at_what_an_image_holds() {
    let folder = Folder::new();
    let rotate = || folder.command("key rotate keys").output().unwrap();
    let rotated = std::thread::scope(|scope| {
        let threads = [(); 8].map(|()| scope.spawn(rotate));
        threads.map(|thread| thread.join().unwrap().status.success())
    });
    assert_eq!(rotated.iter().filter(|&&done| done).count(), 6);
    let ids = folder.listed("signing", "id");
    assert_eq!(ids.len(), 7);
    for id in &ids {
        folder.run(&format!("{SIGN} --key {id}"));
    }
    folder.refuses("key rotate keys", "revoke a retired one");
    folder.run(&format!("key revoke keys --key {}", ids[0]));
    folder.run("key rotate keys");
}

#[test]
fn a_secret_that_is_exposed_or_from_another_ring_is_refused() {
    let folder = Folder::new();
    let signing = format!("keys/signing/{}.key", folder.listed("signing", "id")[0]);
    for secret in ["keys/fleet.key", &signing] {
        let allow = |mode| fs::set_permissions(folder.path(secret), Permissions::from_mode(mode));
        allow(0o640).unwrap();
        folder.refuses(SIGN, "chmod 600");
        allow(0o600).unwrap();

        let text = folder.text(secret);
        let (start, _) = text.split_once("secret = ").unwrap();
        folder.write(secret, format!("{start}secret = {:?}", "0".repeat(64)));
        folder.refuses(SIGN, "holds another");
        folder.write(secret, text);
    }
}

#[test]
fn an_index_is_read_however_it_was_saved_and_refused_if_it_is_unsound() {
    let folder = Folder::new();
    folder.run("key rotate keys");
    let index = folder.text("keys/ring.toml");
    let listed = folder.run("key list keys");
    folder.write(
        "keys/ring.toml",
        format!("\u{FEFF}{}", index.replace('\n', "\r\n")),
    );
    assert_eq!(folder.run("key list keys"), listed);

    let keys = folder.listed("signing", "public");
    let fleet = &folder.listed("fleet", "public")[0];
    let development = String::from(Public(SecretKey::development().public()));
    let no_fleet = String::from(fingerprint(&DEVELOPMENT_FLEET_KEY));
    for (from, to, cause) in [
        (&*keys[1], &*development, "is the development key"),
        (fleet, &no_fleet, "is the development one"),
        (&keys[1], &keys[0], "twice"),
        (&keys[1], &"0".repeat(64), "not a sound"),
        (&keys[1], "12", "64 hexadecimal digits"),
        ("retired", "# retired", "2 current keys"),
        ("retired", "revokd", "unknown field `revokd`"),
        ("version = 1", "version = 2", "version 2"),
        ("version = 1", "version = ", "line 2"),
    ] {
        folder.write("keys/ring.toml", index.replace(from, to));
        folder.refuses("key list keys", cause);
    }
    for other in ["none", ".", "keys/ring.toml"] {
        folder.refuses(&format!("key list {other}"), "is not a key ring");
    }
}

#[test]
fn the_public_half_lists_and_verifies_and_changes_nothing() {
    let folder = Folder::new();
    folder.run(SIGN);
    folder.write("public/ring.toml", folder.read("keys/ring.toml"));
    assert_eq!(folder.run("key list public"), folder.run("key list keys"));
    assert!(
        folder
            .run("payload verify mine.payload --ring public")
            .contains("not decrypted")
    );
    for command in [
        "key rotate public",
        "key revoke public --key current",
        "key provision public a",
        "payload sign mine.elf --version 1 --ring public",
    ] {
        folder.refuses(command, "secret half");
    }
}
