//! An emulated board's fuses, which outlast QEMU in a [file](Fuses).
//!
//! `qemu-virt` has that file as a disk. QEMU's Pi has fuses of its own, which are blank at each launch.
//! So they are burnt from the file before the first instruction, and copied back whenever the guest has
//! burnt any. Both go through the VideoCore's mailbox, by way of QEMU's qtest protocol.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_abi::card::Fuses;
use bartizan_files::PRIVATE;
use zerocopy::{FromBytes, IntoBytes};

const GET_CUSTOMER_OTP: u32 = 0x3_0021;
const GET_PRIVATE_KEY: u32 = 0x3_0081;
const SET: u32 = 0x8000;
/// The tags after which the file is out of date.
pub const BURNS: [u32; 2] = [GET_CUSTOMER_OTP | SET, GET_PRIVATE_KEY | SET];
/// QEMU ignores this tag, and a guest sends it only to ask for a trial.
pub const SET_REBOOT_FLAGS: u32 = 0x3_8064;
/// QEMU ignores this one too, which locks the key.
pub const SET_CRYPTO_KEY_STATUS: u32 = 0x3_8090;

/// The file.
#[derive(Clone)]
pub struct FuseFile(pub PathBuf);

impl FuseFile {
    /// Opens the file at `path`, which is made blank if it is missing.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Self(path.to_owned());
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => file.write(&Fuses::BLANK)?,
            _ => drop(file.read()?),
        }
        Ok(file)
    }

    /// What it holds.
    pub fn read(&self) -> Result<Fuses> {
        let name = self.0.display();
        let bytes =
            bartizan_files::read(&self.0, 4096).with_context(|| format!("cannot read {name}"))?;
        let fuses = Fuses::read_from_bytes(&bytes)
            .ok()
            .filter(|it| it.magic == Fuses::MAGIC);
        fuses.with_context(|| format!("{name} does not hold a board's fuses"))
    }

    fn write(&self, fuses: &Fuses) -> Result<()> {
        bartizan_files::replace(&self.0, fuses.as_bytes(), PRIVATE)
            .with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// Whether the guest has asked for a trial, which then holds no longer.
    pub fn take_tryboot(&self) -> Result<bool> {
        let mut fuses = self.read()?;
        let is_asked = std::mem::take(&mut fuses.tryboot) != 0;
        if is_asked {
            self.write(&fuses)?;
        }
        Ok(is_asked)
    }
}

/// The fuses of a running Pi.
pub struct Otp {
    qtest: BufReader<UnixStream>,
    file: FuseFile,
}

impl Otp {
    /// Burns what `file` holds.
    pub fn load(qtest: UnixStream, file: FuseFile) -> Result<Self> {
        let fuses = file.read()?;
        let qtest = BufReader::new(qtest);
        let mut otp = Self { qtest, file };
        otp.call(GET_PRIVATE_KEY | SET, fuses.key)?;
        otp.call(GET_CUSTOMER_OTP | SET, fuses.counter)?;
        Ok(otp)
    }

    /// Brings the file up to date.
    pub fn save(&mut self) -> Result<()> {
        let fuses = Fuses {
            key: self.call(GET_PRIVATE_KEY, [0; _])?,
            counter: self.call(GET_CUSTOMER_OTP, [0; _])?,
            ..Fuses::BLANK
        };
        if fuses != self.file.read()? {
            self.file.write(&fuses)?;
        }
        Ok(())
    }

    /// QEMU answers at once. The guest's driver skips the answer that this leaves in the mailbox.
    fn call(&mut self, tag: u32, rows: [u8; 32]) -> Result<[u8; 32]> {
        /// RAM between the boot stub and the boot image.
        const SCRATCH: u32 = 0x10_0000;
        const REQUEST: u32 = 0xFE00_B8A0;
        const UNCACHED_PROPERTY_CHANNEL: u32 = 0xC000_0008;
        let header = [64, 0, tag, 40, 0, 0, 8].map(u32::to_le_bytes);
        let message = hex::encode([header.as_flattened(), &rows, &[0; 4]].concat());
        self.ask(&format!("write {SCRATCH:#x} 64 0x{message}"))?;
        self.ask(&format!(
            "writel {REQUEST:#x} {:#x}",
            SCRATCH | UNCACHED_PROPERTY_CHANNEL
        ))?;
        let answer = self.ask(&format!(
            "read {:#x} 32",
            SCRATCH + size_of_val(&header) as u32
        ))?;
        self.ask(&format!("memset {SCRATCH:#x} 64 0"))?;
        Ok(hex::FromHex::from_hex(
            answer.trim().trim_start_matches("OK 0x"),
        )?)
    }

    fn ask(&mut self, command: &str) -> Result<String> {
        self.qtest
            .get_mut()
            .write_all(format!("{command}\n").as_bytes())?;
        let mut answer = String::new();
        self.qtest.read_line(&mut answer)?;
        ensure!(answer.starts_with("OK"), "QEMU's qtest said {answer:?}");
        Ok(answer)
    }
}
