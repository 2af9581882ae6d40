//! The instructions at EL2 for each MiB that Linux reads from its card or writes to it.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use bartizan_harness::card::{self, Transfers};
use bartizan_initramfs::{self as initramfs, Command};
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use crate::bench::guest::COUNTING;
use crate::bench::{Figure, levels};

const LINUX: &str = "[domain.linux]\nrole = 'base'\nkernel = 'debian:6.12'\nmemory = '256MiB'\n\
                     cores = [0]\ndevices = ['sd']";
const MEBIBYTES: u64 = 2;
/// Each row's name, and the bytes in each of its requests.
const SIZES: [(&str, u64); 2] = [("1MiB", 1 << 20), ("4KiB", 4 << 10)];
/// Each row's name, and the operands for `dd`.
const DIRECTIONS: [(&str, &str); 2] = [
    ("read", "if=/dev/mmcblk0 of=/dev/null iflag=direct"),
    ("write", "if=/dev/zero of=/dev/mmcblk0 oflag=direct"),
];
const ROWS: usize = SIZES.len() * DIRECTIONS.len();

pub fn measure() -> Result<Vec<Figure>> {
    let mut figures = measure_by(Transfers::Sdma)?;
    figures.extend(measure_by(Transfers::Pio)?);
    Ok(figures)
}

fn measure_by(transfers: Transfers) -> Result<Vec<Figure>> {
    progress("Measuring", format!("the card by {}", transfers.name()));
    let scratch = Group::new()?;
    let [log, disk] = ["counts", "disk"].map(|name| scratch.folder().join(name));
    File::create(&disk)?.set_len(MEBIBYTES << 20)?;

    let mut names = Vec::new();
    let mut script = "set -e".to_owned();
    for (direction, operands) in DIRECTIONS {
        for (size, bytes) in SIZES {
            let count = (MEBIBYTES << 20) / bytes;
            script += &format!("\ncounted run dd {operands} bs={bytes} count={count} status=none");
            let way = transfers.name().to_lowercase();
            names.push(format!("devices/card/{way}/{direction}-{size}"));
        }
    }
    let counted = fs::read(workspace::build("bartizan-loads", "counted")?)?;
    let boot = card::boot(LINUX, &disk, transfers)?.initramfs(move |it| {
        it.files
            .push(initramfs::File::program("/bin/counted", &*counted));
        it.command = Some(Command::new(&*script));
    });
    let boot = boot.qemu(levels::counted_to(&log)?).qemu(COUNTING);
    let mut machine = boot.deadline(900).quiet().start()?;
    machine.timeout *= 7;
    machine.wait_for_exit()?;
    let console = machine.console();
    let is_as_meant = console.contains(&format!("by {}", transfers.name()));
    ensure!(is_as_meant && !console.contains("refused"), "{console}");

    let counts = levels::read::<ROWS>(&log).with_context(|| console.to_owned())?;
    let figure = |(name, executed): (String, levels::Executed)| {
        let figure = Figure::new(name, executed.el2 / MEBIBYTES, "at EL2 for each MiB", None);
        figure.beside("in-linux", (executed.all - executed.el2) / MEBIBYTES)
    };
    Ok(names.into_iter().zip(counts).map(figure).collect())
}
