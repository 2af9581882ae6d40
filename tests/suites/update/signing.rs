//! What a Pi's boot loader checks, checked by OpenSSL, and the mistakes of the bench.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;
use bartizan_card::disk;
use bartizan_fetch::host;
use bartizan_harness::site::{CARD, Site};
use bartizan_harness::{Turn, binary};
use bartizan_process::command;

fn openssl(site: &Site, words: &str) -> Result<String> {
    let mut openssl: Command = host::tool("openssl", "openssl")?;
    command::output(openssl.current_dir(site.path("")).args(words.split(' ')))
}

/// Checks `bytes` against their signature `file`, which has the form of `rpi-eeprom-digest`'s.
fn verify(site: &Site, ring: &str, bytes: &[u8], file: &[u8]) -> Result<()> {
    fs::write(site.path("signed"), bytes)?;
    let [digest, time, signature] = Vec::from_iter(str::from_utf8(file)?.lines())[..] else {
        panic!("it does not have three lines");
    };
    assert!(
        openssl(site, "dgst -sha256 -r signed")?.starts_with(digest) && time.starts_with("ts: ")
    );
    fs::write(
        site.path("signature"),
        hex::decode(signature.strip_prefix("rsa2048: ").unwrap())?,
    )?;
    openssl(
        site,
        &format!("dgst -sha256 -verify {ring}/boot.pem -signature signature signed"),
    )
    .map(drop)
}

/// Writes a card for the Pi from `ring`, with these further `words` for the tool.
fn image(site: &Site, ring: &str, words: &str) -> Result<()> {
    let [payload, guest] = [
        binary("bartizan-probe", "probe")?,
        binary("bartizan-test-guests", "test-guest")?,
    ];
    let text = format!(
        "board = 'raspi4'\nkeys = {{ ring = {ring:?}, release = true }}\nrelease = {{ name = 'pump', version = 1 }}
         monitor.m = {{ payload = {payload:?}, watch = 'guest', core = 1 }}
         domain.guest = {{ role = 'base', kernel = {guest:?}, memory = '4MiB', cores = [0] }}"
    );
    fs::write(site.path("a.toml"), text)?;
    site.tool(&format!("image a.toml -o card{words}"))?;
    let slot = disk::read_file(&site.path(CARD), 0)?;
    assert!(!slot.contains_key("device.id"));
    verify(site, ring, &slot["boot.img"], &slot["boot.sig"])?;
    assert!(
        verify(
            site,
            if ring == "ring" { "other" } else { "ring" },
            &slot["boot.img"],
            &slot["boot.sig"]
        )
        .is_err()
    );
    Ok(())
}

#[test]
fn a_slot_and_the_eeproms_configuration_are_signed_by_the_ring_or_by_an_hsm() -> Result<()> {
    let site = Site::new("raspi4")?;
    openssl(&site, "genrsa -out hsm.key 2048")?;
    openssl(&site, "pkey -in hsm.key -pubout -out hsm.pem")?;
    let pasted = fs::read_to_string(site.path("hsm.pem"))?.replace('\n', " \r\n");
    fs::write(site.path("hsm.pem"), pasted)?;
    site.tool("key new other --boot-public hsm.pem")?;
    assert!(!site.path("other/boot.key").exists());
    for (wrapper, key) in [("hsm", "hsm.key"), ("wrong", "ring/boot.key")] {
        let script = format!(
            "#!/bin/sh\n[ \"$1 $2\" = '-a rsa2048-sha256' ] && openssl dgst -sha256 -sign {key} \"$3\" | od -An -v -tx1\n"
        );
        fs::write(site.path(wrapper), script)?;
        fs::set_permissions(site.path(wrapper), fs::Permissions::from_mode(0o700))?;
    }

    image(&site, "ring", "")?;
    for (words, cause) in [
        ("", "pass --sign-with"),
        (" --sign-with ./wrong", "signs with another key"),
    ] {
        let refusal = format!("{:#}", image(&site, "other", words).unwrap_err());
        assert!(refusal.contains(cause), "{refusal}");
    }
    image(&site, "other", " --sign-with ./hsm")?;

    site.tool("key eeprom ring eeprom")?;
    let configuration = fs::read_to_string(site.path("eeprom/boot.conf"))?;
    assert!(
        configuration.contains("\nSIGNED_BOOT=1\n") && !configuration.contains("program_pubkey")
    );
    verify(
        &site,
        "ring",
        configuration.as_bytes(),
        &fs::read(site.path("eeprom/boot.conf.sig"))?,
    )
}

#[test]
fn no_card_is_made_that_its_proxy_or_its_monitor_would_refuse() -> Result<()> {
    let site = Site::new("raspi4")?;
    site.tool("key new other")?;
    site.tool("key provision other fan")?;
    image(&site, "ring", "")?;
    site.tool("bundle a.toml")?;
    fs::copy(site.path(CARD), site.path("copy"))?;
    let text = fs::read_to_string(site.path("a.toml"))?;
    fs::write(site.path("a.toml"), text.replace("4MiB", "8MiB"))?;
    for (words, cause) in [
        ("bundle a.toml", "another release with version 1"),
        ("image a.toml -o card", "another release with version 1"),
        ("update a.toml copy", "another release with version 1"),
        (
            "enrol card/card.img ring/devices/pump",
            "the image for every device",
        ),
        ("enrol copy other/devices/fan", "another key ring"),
    ] {
        let refusal = format!("{:#}", site.tool(words).unwrap_err());
        assert!(refusal.contains(cause), "{refusal}");
    }
    let _turn = Turn::wait_interleaved();
    let failure = site
        .tool("run a.toml --card copy --device ring/devices/pump")
        .unwrap_err();
    assert!(
        format!("{failure:#}").contains("monitor refused to start"),
        "{failure:#}"
    );
    Ok(())
}
