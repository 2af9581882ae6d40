//! What commit 9a1861d stored is opened and used by today's tool.

use bartizan_abi::card::IDENTITY;
use bartizan_abi::identity::Identity;
use bartizan_abi::signed::{Unverified, purpose};
use bartizan_attestation::Reference;
use bartizan_harness::Result;
use bartizan_keys::boot_key::BootKey;
use bartizan_keys::keyring::{CURRENT, Keyring};
use ed25519_dalek::{Signature, VerifyingKey};

use super::rig::{CARD, Folder, IMAGE};

#[test]
fn its_ring_verifies_its_payload_and_goes_on_working() -> Result<()> {
    let folder = Folder::new()?;
    let said = folder.run("payload verify probe.payload --ring ring")?;
    assert_eq!(said, "probe version 1 is signed by 66c80344c27ab68d\n");
    let listed = folder.run("key list ring")?;
    for word in ["df50e841358a5d28", "retired", "pump", "revoked"] {
        assert!(listed.contains(word), "{listed}");
    }
    folder.run("key provision ring gate")?;
    folder.run("key rotate ring --device pump")?;
    folder.run("key rotate ring")?;
    folder.run("payload sign firmware/probe --ring ring --version 2 -o probe.payload")?;
    folder.run("payload verify probe.payload --system a.toml")?;
    Ok(())
}

#[test]
fn its_signed_policy_is_what_is_signed_today() -> Result<()> {
    let folder = Folder::new()?;
    let old = folder.read("a.signed")?;
    let parts = Unverified::split(&old, purpose::POLICY).unwrap();
    let key = Keyring::open(&folder.path("ring"))?.signer(CURRENT)?.public;
    let signature = Signature::from_bytes(parts.signature);
    assert!(
        (VerifyingKey::from_bytes(&key.0).unwrap())
            .verify_strict(parts.message, &signature)
            .is_ok()
    );
    folder.write("a.bin", parts.body)?;
    folder.run("policy sign a.bin --ring ring --version 1")?;
    assert!(folder.read("a.signed")? == old);
    Ok(())
}

#[test]
fn its_boot_image_and_reference_values_are_known_and_packed_over() -> Result<()> {
    let folder = Folder::new()?;
    let load = || Reference::load(&folder.path("a.reference"));
    let old = load()?;
    assert!(old.encode().into_bytes() == folder.read("a.reference")?);
    let image = folder.read("a.img")?;
    folder.run("pack a.toml")?;
    assert!(folder.read("a.img")? != image);
    let kernel = |values: &Reference| {
        values
            .boot
            .iter()
            .find(|m| m.name == "idle/kernel")
            .cloned()
    };
    assert_eq!(kernel(&old).unwrap(), kernel(&load()?).unwrap());
    Ok(())
}

#[test]
fn its_card_is_rolled_back_updated_and_written_again_with_its_identity_and_data() -> Result<()> {
    let folder = Folder::new()?;
    let identity = folder.read("ring/devices/pump/device.id")?;
    assert_eq!(folder.releases()?, "ba");
    let said = folder.run(&format!("roll-back {CARD}"))?;
    assert!(said.contains("no checksums"), "{said}");
    assert!(folder.slot(0)?["bartizan.img"] == folder.read("a.img")?);

    folder.run(&format!("update c.toml {CARD}"))?;
    assert_eq!(folder.releases()?, "ca");
    assert_eq!(folder.slot(0)?["device.id"], identity);

    let lost = "image a.toml --identity ring/devices/lost/device.id";
    folder.assert_refuses(lost, &["was revoked"])?;
    folder.run(&format!("{IMAGE} --disk disk"))?;
    assert_eq!(folder.slot(0)?["device.id"], identity);
    assert!(folder.read(CARD)?.ends_with(&folder.read("disk")?));
    Ok(())
}

#[test]
fn its_ring_gains_a_boot_key_and_its_card_takes_a_signed_release() -> Result<()> {
    let folder = Folder::new()?;
    let old = String::from_utf8(folder.read("c.toml")?)?;
    folder.write("c.toml", old + "\n[release]\nname = 'pump'\nversion = 1\n")?;
    let update = format!("update c.toml {CARD}");
    folder.assert_refuses(&update, &["bartizan enrol"])?;
    folder.run(&format!("enrol {CARD} --overwrite"))?;
    folder.assert_refuses(&update, &["bartizan key boot"])?;

    let listed = folder.run("key list ring")?;
    folder.run("key boot ring")?;
    assert_eq!(folder.run("key list ring")?, listed);
    folder.assert_refuses("key boot ring", &["never replaced"])?;
    folder.run(&update)?;
    let slot = folder.slot(0)?;
    BootKey::of(&Keyring::open(&folder.path("ring"))?)?
        .verify(&slot["boot.img"], &slot["boot.sig"])?;
    let card = folder.read(CARD)?;
    // The card's copy has gained a route, which is that of the link.
    let stored = Identity::decode(&folder.read("ring/devices/pump/device.id")?)?;
    assert!(card[IDENTITY as usize..].starts_with(&stored.encode()));
    assert!(card.ends_with(&folder.read("disk")?));
    folder.run(&format!("roll-back {CARD}"))?;
    assert_eq!(folder.releases()?, "b-");
    Ok(())
}
