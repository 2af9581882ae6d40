//! A user's folder, as the tool of commit 9a1861d left it.
//!
//! **Every key in the sample is a throw-away one, and is public.**
//!
//! | In it | Is |
//! |---|---|
//! | `ring/` | A ring with a retired key, the device `pump`, and the revoked device `lost` |
//! | `a.toml`, `b.toml` | Two releases of a tiny system, with `idle.bin` and `board.dtb` |
//! | `probe.payload`, `a.te`, `a.signed` | Its signed payload, its policy, and that policy signed |
//! | `a.img`, `a.reference` | From `pack a.toml` |
//! | `a.card/`, `b.reference` | From `image a.toml --disk disk` for `pump`, and then `update b.toml` |
//! | `boot-loader/` | Stand-ins for the Pi's boot loader |

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use bartizan_card::{Files, disk};
use bartizan_harness::{Result, binary};
use bartizan_program::compression;
use tempfile::TempDir;

use super::snapshot::{Snapshot, Sparse};

const SAMPLE: &[u8] = include_bytes!("9a1861d-with-throw-away-keys.tar.xz");
pub const CARD: &str = "a.card/card.img";
/// Writes the sample's card again, with today's tool and firmware.
pub const IMAGE: &str = "image a.toml --identity ring/devices/pump/device.id";

/// The tool, and then the programs for its `--firmware`.
static PROGRAMS: LazyLock<[PathBuf; 4]> = LazyLock::new(|| {
    let programs = [
        ("bartizan", "bartizan"),
        ("bartizan-raspi4", "raspi4-gicv2"),
        ("bartizan-monitor-runtime", "monitor-runtime"),
        ("bartizan-probe", "probe"),
    ];
    programs.map(|(package, name)| binary(package, name).unwrap())
});

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Result<Self> {
        Self::within(&std::env::temp_dir())
    }

    pub fn within(parent: &Path) -> Result<Self> {
        let folder = Self(tempfile::tempdir_in(parent)?);
        let mut archive = tempfile::tempfile()?;
        archive.write_all(&compression::expand(SAMPLE.to_vec(), 64 << 20)?)?;
        archive.rewind()?;
        let mut tar = Command::new("tar");
        tar.args(["--no-same-owner", "-xf", "-", "-C"])
            .arg(folder.root());
        assert!(tar.stdin(archive).status()?.success());
        for name in ["firmware", "root/etc", "root/usr"] {
            fs::create_dir_all(folder.path(name))?;
        }
        for program in &PROGRAMS[1..] {
            let name = program.file_name().unwrap();
            symlink(program, folder.path("firmware").join(name))?;
        }
        folder.write("firmware/bartizan-agent", "\x7FELF bartizan-agent")?;
        let a = fs::read_to_string(folder.path("a.toml"))?;
        folder.write("c.toml", a.replace("release=a", "release=c"))?;
        Ok(folder)
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        fs::create_dir_all(self.path(name).with_file_name(""))?;
        Ok(fs::write(self.path(name), contents)?)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        Ok(Sparse::read(&self.path(name))?.bytes())
    }

    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::of(self.root())
    }

    /// The tool and its `words`, with the flags that keep it from building and fetching.
    pub fn arguments(&self, words: &str) -> Vec<PathBuf> {
        let local = match words.split(' ').next() {
            Some("image" | "update") => "--firmware firmware --boot-loader boot-loader",
            Some("pack" | "install-agent") => "--firmware firmware",
            _ => "",
        };
        let words = words.split_whitespace().chain(local.split_whitespace());
        [PROGRAMS[0].clone()]
            .into_iter()
            .chain(words.map(Into::into))
            .collect()
    }

    fn command(&self, words: &str) -> Command {
        let arguments = self.arguments(words);
        let mut command = Command::new(&arguments[0]);
        command.args(&arguments[1..]).current_dir(self.root());
        command
    }

    pub fn attempt(&self, words: &str) -> Result<Output> {
        Ok(self.command(words).output()?)
    }

    /// All that it printed, having succeeded.
    #[track_caller]
    pub fn run(&self, words: &str) -> Result<String> {
        let output = self.attempt(words)?;
        assert!(output.status.success(), "{words}: {output:?}");
        Ok(String::from_utf8([output.stdout, output.stderr].concat())?)
    }

    /// Asserts that it fails, says all of `causes`, and changes nothing. Returns what it said.
    #[track_caller]
    pub fn assert_refuses(&self, words: &str, causes: &[&str]) -> Result<String> {
        let before = self.snapshot()?;
        let output = self.attempt(words)?;
        let said = String::from_utf8(output.stderr)?;
        let is_told = causes.iter().all(|cause| said.contains(cause));
        assert!(
            output.status.code() == Some(1) && is_told,
            "{words}: {said}"
        );
        assert_eq!(before.differences(&self.snapshot()?), [""; 0], "{words}");
        Ok(said)
    }

    /// The files in the card's slot that boots, which is 0, or in its spare.
    pub fn slot(&self, slot: usize) -> Result<Files> {
        disk::read(&self.read(CARD)?, slot)
    }

    /// The letter of the release in each slot.
    pub fn releases(&self) -> Result<String> {
        const MARK: &[u8] = b"release=";
        let letter = |slot| {
            let image = self.slot(slot).ok()?.remove("bartizan.img")?;
            Some(char::from(
                image[memchr::memmem::find(&image, MARK)? + MARK.len()],
            ))
        };
        Ok([0, 1]
            .map(|slot| letter(slot).unwrap_or('-'))
            .iter()
            .collect())
    }

    /// Where an entry of the card's partition table starts.
    pub fn partition(&self, entry: usize) -> Result<u64> {
        let card = self.read(CARD)?;
        Ok(disk::parse(&card, card.len() as u64)?.span(entry).start)
    }

    pub fn patch_card(&self, at: u64, bytes: &[u8]) -> Result<()> {
        let card = File::options().write(true).open(self.path(CARD))?;
        Ok(card.write_all_at(bytes, at)?)
    }

    /// Writes garbage over the end of the first `text` in a slot.
    pub fn damage(&self, slot: usize, text: &str) -> Result<()> {
        let start = self.partition(slot)?;
        let found = memchr::memmem::find(&self.read(CARD)?[start as usize..], text.as_bytes());
        self.patch_card(start + (found.unwrap() + text.len() - 2) as u64, b"??")
    }
}
