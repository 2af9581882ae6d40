//! The boot slot of a signed release. The boot loader checks `boot.img`, and reads all else from that.
//!
//! Both slots have the same `autoboot.txt`, which names entries of the partition table and not places on
//! the card. So a commit has only to change the table, and no file is ever rewritten in place.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use bartizan_abi::identity::Identity;
use bartizan_abi::measure::Digest;
use bartizan_keys::keyring::fingerprint;
use bartizan_keys::stored::Public;
use bartizan_pack::Release;
use bartizan_pack::card::CONFIG_HEADING;
use sha2::{Digest as _, Sha256};

use crate::{CONFIG, Files, slot};

/// A bare FAT file system with the release's files.
pub const IMAGE: &str = "boot.img";
/// Its signature.
pub const SIGNATURE: &str = "boot.sig";
/// The file that says which entry boots, and which is tried.
pub const AUTOBOOT: &str = "autoboot.txt";
/// Says which release this is, for a host. It sorts last, so a slot's used part never ends in zeros.
pub const DESCRIPTION: &str = "release.txt";
/// The files that [`wrap`] makes.
pub const NAMES: [&str; 5] = [AUTOBOOT, IMAGE, SIGNATURE, CONFIG, DESCRIPTION];

const MAX_IMAGE: usize = 96_000_000;
const SECURITY: &str = "security = ";
const FLEET: &str = "fleet = ";

/// A slot that boots `files`, less its checksums. `sign` makes the signature file.
pub(crate) fn wrap(
    files: &Files,
    release: &Release,
    fleet: &Public,
    root: Option<Digest>,
    sign: impl FnOnce(&[u8]) -> Result<String>,
) -> Result<Files> {
    // FAT16 with small clusters needs 4 MiB, and its tables take a 250th.
    let size: usize = files.values().map(Vec::len).sum();
    let size = (size + size / 100 + (512 << 10))
        .next_multiple_of(1 << 20)
        .max(16 << 20);
    ensure!(
        size <= MAX_IMAGE,
        "{IMAGE} would have {} MB, and the boot loader takes at most 96; move files from the initramfs to `root`",
        size.div_ceil(1_000_000)
    );
    let mut image = vec![0; size];
    let format = fatfs::FormatVolumeOptions::new().fat_type(fatfs::FatType::Fat16);
    fatfs::format_volume(Cursor::new(&mut *image), format.bytes_per_cluster(2048))?;
    slot::add_files(&mut image, files)?;

    let Release {
        name,
        version,
        security,
        ..
    } = release;
    let mut description = format!(
        "# A release of Bartizan's, in format 1.\nname = {name:?}\nversion = {version}\n{SECURITY}{security}\n\
         {FLEET}\"{}\"\n",
        hex::encode(fleet.0)
    );
    description.extend(root.map(|digest| format!("root = {:?}\n", hex::encode(digest))));
    let autoboot = "[all]\ntryboot_a_b=1\nboot_partition=1\n[tryboot]\nboot_partition=2\n";
    // A board that does not insist on signatures yet takes the same image.
    let config = format!("{CONFIG_HEADING}\nboot_ramdisk=1\n");
    let signature = sign(&image)?;
    let contents = [
        autoboot.into(),
        image,
        signature.into(),
        config.into(),
        description.into(),
    ];
    Ok(NAMES.map(String::from).into_iter().zip(contents).collect())
}

/// The files that a signed `slot` boots, if its image is whole. Its signer is not checked.
pub fn unwrap(slot: &Files) -> Result<Files> {
    let file = |name| slot.get(name).with_context(|| format!("it has no {name}"));
    let digest = hex::encode(Sha256::digest(file(IMAGE)?));
    ensure!(
        file(SIGNATURE)?.starts_with(digest.as_bytes()),
        "its {IMAGE} is damaged"
    );
    slot::files(file(IMAGE)?)
}

/// What follows `key` in the description of the release in `slot`.
fn described<'a>(slot: &'a Files, key: &str) -> Option<&'a str> {
    let text = str::from_utf8(slot.get(DESCRIPTION)?).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))
}

/// The security level of the release in `slot`. One that is not signed has 0.
pub(crate) fn security(slot: &Files) -> u32 {
    described(slot, SECURITY)
        .and_then(|level| level.parse().ok())
        .unwrap_or(0)
}

/// Whether the release in `slot` is known to be of another fleet than `identity`.
pub(crate) fn is_of_another_fleet(slot: &Files, identity: &Identity) -> bool {
    let own = hex::encode(fingerprint(&identity.fleet_key).0);
    described(slot, FLEET).is_some_and(|fleet| fleet.trim_matches('"') != own)
}

/// The bytes of a boot slot that holds `files`, as far as they are in use. Any card has room for them.
pub fn used_part(files: &Files) -> Result<Vec<u8>> {
    let mut bytes = vec![0; crate::disk::SMALLEST_SLOT];
    slot::fill(&mut bytes, 0, files)?;
    bytes.truncate(
        bytes
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| last + 1),
    );
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_in_format_1_gives_its_level() {
        let text =
            "# A release of Bartizan's, in format 1.\nname = \"pump\"\nversion = 7\nsecurity = 3\n";
        assert_eq!(
            security(&Files::from([(DESCRIPTION.into(), text.into())])),
            3
        );
    }
}
