//! The board that a release runs on: its loader, its fuses and its reset.
//!
//! QEMU is launched afresh for each boot, since only then does it load another image. Nothing outlasts
//! a launch but the card and the fuses, as on hardware.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use bartizan_abi::card::{DATA, ROOT_HEADER};
use bartizan_card::disk;
use bartizan_keys::boot_key::BootKey;
use bartizan_pack::System;
use bartizan_pack::board::ReleaseHardware;
use bartizan_process::command;

use super::options::Options;
use crate::fuses::{self, FuseFile, Otp};
use crate::loader::Loader;
use crate::network::escaped;
use crate::qemu::Qemu;

const QMP_SOCKET: &str = "qmp";
const QTEST_SOCKET: &str = "qtest";
/// QEMU's trace of each tag that a Pi's guest sends to the VideoCore.
const TRACE: &str = "bcm2835_mbox_property";

pub(super) struct Board {
    loader: Loader,
    fuses: FuseFile,
    hardware: ReleaseHardware,
    /// The file of `--disk`, which is the card's third partition.
    disk: Option<PathBuf>,
    /// The caller lets the machine run, from a debugger.
    is_held: bool,
    folder: PathBuf,
}

/// One launch of QEMU, as far as the board has to follow it.
pub(super) struct Boot {
    /// What QEMU needs beside the session's arguments.
    pub arguments: Vec<OsString>,
    control: JoinHandle<Result<bool>>,
    mailbox: Arc<Mailbox>,
}

/// What a Pi's guest has asked of the VideoCore.
#[derive(Default)]
pub(super) struct Mailbox {
    otp: Mutex<Option<Otp>>,
    tryboot: AtomicBool,
}

impl Board {
    /// The board for `system`, which is a release, with the file `card` in it.
    pub fn new(
        qemu: &Qemu,
        system: &System,
        card: &Path,
        folder: &Path,
        options: &Options,
    ) -> Result<Self> {
        let hardware = system
            .board()
            .release
            .as_ref()
            .context("the board runs no release")?
            .hardware;
        let has_argument = |flag: &str| options.qemu_arguments.iter().any(|it| it == flag);
        ensure!(
            hardware == ReleaseHardware::Virtio || !has_argument("-D"),
            "-D would take away QEMU's trace, by which `run` follows the Pi's fuses"
        );
        let fuses = match &options.card {
            Some(card) => card.with_added_extension("fuses"),
            None => folder.join("fuses"),
        };
        let tree = system
            .tree_name()
            .is_none()
            .then(|| machine_tree(qemu, system, folder));
        Ok(Self {
            loader: Loader {
                card: card.canonicalize()?,
                key: BootKey::of(system.trust().keyring().context("a release has a ring")?)?,
                tree: tree.transpose()?,
            },
            fuses: FuseFile::open(&fuses)?,
            hardware,
            disk: options
                .disk
                .as_deref()
                .map(Path::canonicalize)
                .transpose()?,
            is_held: has_argument("-S"),
            folder: folder.to_owned(),
        })
    }

    /// Runs the loader, and gets ready for the QEMU that has to follow.
    pub fn power_on(&self, tryboot: bool, log: &mut dyn FnMut(String)) -> Result<Boot> {
        // The flag does not outlast the power.
        self.fuses.take_tryboot()?;
        let loaded = self.loader.load(tryboot, &self.folder, log)?;
        let mut words = vec!["-no-reboot".to_owned(), "-S".to_owned()];
        let mut listen = |name: &str| {
            let path = self.folder.join(name);
            bartizan_files::remove(&path)?;
            words.extend([
                "-chardev".into(),
                format!("socket,id={name},path={}", text(&path)?),
            ]);
            anyhow::Ok(UnixListener::bind(path)?)
        };
        let qmp = listen(QMP_SOCKET)?;
        let is_pi = self.hardware == ReleaseHardware::RaspberryPi;
        let qtest = is_pi.then(|| listen(QTEST_SOCKET)).transpose()?;
        words.extend(["-mon".into(), format!("{QMP_SOCKET},mode=control")]);
        if is_pi {
            let object = format!("qtest,id=fuses,chardev={QTEST_SOCKET},log=none");
            words.extend(["-object".into(), object, "-trace".into(), TRACE.into()]);
        } else {
            words.extend(self.virtio_disks(loaded.slot)?);
        }

        let mailbox = Arc::new(Mailbox::default());
        let shared = mailbox.clone();
        let fuses = self.fuses.clone();
        let is_held = self.is_held;
        let control = thread::spawn(move || {
            let mut otp = shared.otp.lock().unwrap_or_else(PoisonError::into_inner);
            let qmp = qmp.accept()?.0;
            let qtest = qtest.map(|listener| listener.accept()).transpose()?;
            follow(&qmp, is_held, move || {
                *otp = qtest
                    .map(|(stream, _)| Otp::load(stream, fuses))
                    .transpose()?;
                Ok(())
            })
        });
        let mut arguments = loaded.arguments;
        arguments.extend(words.into_iter().map(Into::into));
        Ok(Boot {
            arguments,
            control,
            mailbox,
        })
    }

    /// The monitor gets the whole card. Linux gets the user's data, and then the root of `slot`.
    fn virtio_disks(&self, slot: usize) -> Result<Vec<String>> {
        const PCI: &str = "virtio-blk-pci,disable-legacy=on,iommu_platform=on";
        let card = &self.loader.card;
        let table = disk::table_of(card)?;
        let mut words = vec![
            "-global".to_owned(),
            "virtio-mmio.force-legacy=false".to_owned(),
        ];
        let mut attach =
            |id: &str, path: &Path, part: Option<Range<u64>>, access: &str, device: &str| {
                let part =
                    part.map(|it| format!(",offset={},size={}", it.start, it.end - it.start));
                let file = format!(
                    "file.driver=file,file.locking=off,file.filename={}",
                    text(path)?
                );
                let drive = format!(
                    "if=none,id={id},driver=raw{}{access},{file}",
                    part.unwrap_or_default()
                );
                words.extend([
                    "-drive".into(),
                    drive,
                    "-device".into(),
                    format!("{device},drive={id}"),
                ]);
                anyhow::Ok(())
            };
        // Killing QEMU loses no write that it has made, so the host's disk need not be flushed.
        attach(
            "card",
            card,
            None,
            ",cache.no-flush=on",
            "virtio-blk-device,bus=virtio-mmio-bus.8",
        )?;
        attach(
            "fuses",
            &self.fuses.0,
            None,
            "",
            "virtio-blk-device,bus=virtio-mmio-bus.16",
        )?;
        match (&self.disk, table.span(DATA)) {
            (Some(disk), _) => attach("disk", disk, None, "", PCI)?,
            (None, data) if !data.is_empty() => attach("disk", card, Some(data), "", PCI)?,
            (None, _) => {}
        }
        if let Some(root) = table.root(slot) {
            attach(
                "root",
                card,
                Some(root.start + ROOT_HEADER..root.end),
                ",read-only=on",
                PCI,
            )?;
        }
        Ok(words)
    }

    /// Once QEMU has ended: `None` unless the guest reset the board, and then whether it asked for a trial.
    pub fn ended(&self, boot: Boot) -> Result<Option<bool>> {
        for name in [QMP_SOCKET, QTEST_SOCKET] {
            // This ends the wait for a QEMU that never started. Otherwise nobody listens.
            let _ = UnixStream::connect(self.folder.join(name));
        }
        let is_reset = boot
            .control
            .join()
            .ok()
            .context("the board's thread has panicked")??;
        let tryboot = self.fuses.take_tryboot()? || boot.mailbox.tryboot.load(Ordering::Acquire);
        Ok(is_reset.then_some(tryboot))
    }
}

impl Boot {
    pub fn mailbox(&self) -> Arc<Mailbox> {
        self.mailbox.clone()
    }
}

impl Mailbox {
    /// Acts on a line of QEMU's log, and returns what is to be shown in its place.
    pub fn filter(&self, line: String) -> Option<String> {
        if !line.contains(TRACE) {
            return Some(line);
        }
        let digits = line.split_once("tag:0x")?.1.split(' ').next()?;
        match u32::from_str_radix(digits, 16).ok()? {
            fuses::SET_REBOOT_FLAGS => self.tryboot.store(true, Ordering::Release),
            fuses::SET_CRYPTO_KEY_STATUS => {
                return Some(
                    "the guest has asked to lock the board's key, which only a real board does"
                        .into(),
                );
            }
            tag if fuses::BURNS.contains(&tag) => {
                let mut otp = self.otp.lock().unwrap_or_else(PoisonError::into_inner);
                let error = otp.as_mut()?.save().err()?;
                return Some(format!("cannot save the board's fuses: {error:#}"));
            }
            _ => {}
        }
        None
    }
}

/// Has `prepare` run once the machine is built, lets that run, and returns whether it ended in a reset.
fn follow(
    mut qmp: &UnixStream,
    is_held: bool,
    prepare: impl FnOnce() -> Result<()>,
) -> Result<bool> {
    // The stream ends when QEMU does, however that comes about.
    let mut lines = BufReader::new(qmp).lines().map_while(Result::ok);
    let _ = qmp.write_all(b"{\"execute\":\"qmp_capabilities\"}\n");
    if !lines.any(|line| line.contains("\"return\"")) {
        return Ok(false);
    }
    let prepared = prepare();
    let command = match (&prepared, is_held) {
        (Err(_), _) => "quit",
        (Ok(()), true) => "query-status",
        (Ok(()), false) => "cont",
    };
    let _ = qmp.write_all(format!("{{\"execute\":\"{command}\"}}\n").as_bytes());
    prepared.context("cannot give the board its fuses")?;
    Ok(lines.any(|line| line.contains("\"guest-reset\"")))
}

fn text(path: &Path) -> Result<String> {
    Ok(escaped(path.to_str().context("QEMU needs a UTF-8 path")?))
}

/// The device tree that QEMU makes for the machine.
fn machine_tree(qemu: &Qemu, system: &System, folder: &Path) -> Result<Vec<u8>> {
    let path = folder.join("machine.dtb");
    let mut dump = qemu.command();
    dump.args(["-nodefaults", "-no-user-config", "-display", "none"]);
    dump.args(system.qemu_arguments())
        .args(["-machine", &format!("dumpdtb={}", text(&path)?)]);
    command::output(&mut dump)?;
    Ok(fs::read(path)?)
}
