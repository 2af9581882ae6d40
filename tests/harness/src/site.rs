//! A key ring, one device's card and its releases, all made with the tool as a user makes them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use bartizan_abi::card::{BOOTING, SPARE};
use bartizan_card::disk;
use bartizan_fetch::host;
use bartizan_keys::device_files::DeviceFiles;
use bartizan_process::command;
use tempfile::TempDir;

use crate::{Boot, Machine, NO_CIPHER_TESTS, binary};

/// The card's image, in a site's folder.
pub const CARD: &str = "card/card.img";
/// The device's folder there.
pub const DEVICE: &str = "ring/devices/pump";

/// A folder with the ring `ring`, whose one device is `pump`.
pub struct Site {
    folder: TempDir,
    board: &'static str,
    /// Further tables for each release's system file.
    pub tables: String,
}

/// What differs between releases. Each has a root whose file `release` holds its version.
#[derive(Clone, Copy, Default)]
pub struct Release<'a> {
    /// Its version.
    pub version: u64,
    /// Further keys for `[release]`.
    pub keys: &'a str,
    /// Further words for Linux's command line.
    pub cmdline: &'a str,
}

impl Release<'_> {
    /// One with nothing but its `version` to tell it from the others.
    pub fn plain(version: u64) -> Self {
        Self {
            version,
            ..Self::default()
        }
    }
}

impl Site {
    /// One for `board`, with no release yet.
    pub fn new(board: &'static str) -> Result<Self> {
        let site = Self {
            folder: TempDir::new()?,
            board,
            tables: String::new(),
        };
        site.tool("key new ring")?;
        site.tool("key provision ring pump")?;
        Ok(site)
    }

    /// Where the file `name` is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs `bartizan` here, with `words` that spaces separate.
    pub fn tool(&self, words: &str) -> Result<String> {
        let mut tool = Command::new(binary("bartizan", "bartizan")?);
        command::output(tool.current_dir(self.folder.path()).args(words.split(' ')))
    }

    /// A system file, less its board.
    fn system(
        &self,
        Release {
            version,
            keys,
            cmdline,
        }: Release<'_>,
    ) -> String {
        let [ring, root] = ["ring", &format!("{version}.root")].map(|name| self.path(name));
        let devices = if self.board == "raspi4" {
            "devices = ['ethernet', 'sd']"
        } else {
            ""
        };
        format!(
            "keys = {{ ring = {ring:?}, release = true }}
             monitor.kernel = {{ payload = 'kernel-integrity', watch = 'linux', core = 3, period = '10s' }}
             [release]\nname = 'pump'\nversion = {version}\nroot = {root:?}\n{keys}
             [domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '256MiB'\ncores = [0]\n{devices}
             cmdline = '{NO_CIPHER_TESTS} release={version} {cmdline}'\n{}",
            self.tables
        )
    }

    /// Writes `name`, a file system of 4 MiB with these files.
    fn file_system(&self, name: &str, files: &[(&str, &[u8])]) -> Result<()> {
        let tree = TempDir::new()?;
        files
            .iter()
            .try_for_each(|(name, bytes)| fs::write(tree.path().join(name), bytes))?;
        let mut mkfs = host::tool("mke2fs", "e2fsprogs")?;
        mkfs.args(["-qF", "-t", "ext4", "-d"]).arg(tree.path());
        command::output(mkfs.arg(self.path(name)).arg("4M")).map(drop)
    }

    /// Writes `VERSION.toml`, its root and `VERSION.bundle`.
    pub fn bundle(&self, release: Release<'_>) -> Result<()> {
        let version = release.version.to_string();
        let bulk = version.repeat(1 << 20);
        let files = [
            ("release", version.as_bytes()),
            ("bulk", &bulk.as_bytes()[..1 << 20]),
        ];
        self.file_system(&format!("{version}.root"), &files)?;
        let text = format!("board = {:?}\n{}", self.board, self.system(release));
        fs::write(self.path(&format!("{version}.toml")), text)?;
        self.tool(&format!("bundle {version}.toml -o {version}.bundle"))
            .map(drop)
    }

    /// Writes release 1, with these further `keys`, and an enrolled card with that and a disk for the user's data.
    pub fn first_card(&self, keys: &str) -> Result<()> {
        self.bundle(Release {
            keys,
            ..Release::plain(1)
        })?;
        self.file_system("data", &[])?;
        self.tool("image 1.toml -o card --disk data")?;
        if self.board == "raspi4" {
            // QEMU's card takes minutes to write a blank slot, so the spare gets a release that is alike.
            let card = File::options()
                .read(true)
                .write(true)
                .open(self.path(CARD))?;
            let table = disk::table_of(&self.path(CARD))?;
            let mut slot = vec![0; 64 << 20];
            card.read_exact_at(&mut slot, table.span(BOOTING).start)?;
            card.write_all_at(&slot, table.span(SPARE).start)?;
        }
        self.tool(&format!("enrol {CARD} {DEVICE} --overwrite"))
            .map(drop)
    }

    /// A boot of the card, whose proxy has the bundles with these `versions` and nothing else.
    pub fn boot(&self, versions: &[u64]) -> Boot {
        let bundle = |version| ["--bundle".into(), self.path(&format!("{version}.bundle"))];
        let boot = Boot::new(&self.system(Release::plain(1))).board(self.board);
        let boot = boot.long_timeouts().proxy(versions.iter().flat_map(bundle));
        boot.options(|options| {
            options.card = Some(self.path(CARD));
            options.device = Some(DeviceFiles::in_dir(&self.path(DEVICE)));
            options.unattested = true;
            options.admin = true;
        })
    }

    /// Mounts the root on `/r` and the user's data on `/d`, and checks that the kernel and the root
    /// are both of `version`.
    pub fn mount(&self, machine: &mut Machine, version: u64) -> Result<()> {
        let [root, data] = match self.board {
            "raspi4" => ["/dev/mmcblk0p1", "/dev/mmcblk0p2"],
            _ => ["/dev/vdb", "/dev/vda"],
        };
        machine.wait_for_shell()?;
        let found = machine.run(&format!(
            "until [ -b {root} -a -b {data} ]; do usleep 50000; done; mkdir /r /d && \
             mount -t ext4 -o ro {root} /r && mount -t ext4 {data} /d && \
             echo root=$(cat /r/release) $(grep -o 'release=[0-9]*' /proc/cmdline)"
        ))?;
        let expected = format!("root={version} release={version}");
        ensure!(
            found.lines().any(|line| line == expected),
            "release {version} has {found}"
        );
        Ok(())
    }
}
