//! What measurement costs the hypervisor, Linux and the verifier.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use bartizan_abi::measure::{Entry, MAX_NAME};
use bartizan_attestation::{extended, ima, template_hash};
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::host;
use bartizan_harness::Machine;
use bartizan_initramfs::File;
use bartizan_pack::System;
use bartizan_process::{command, progress};
use bartizan_workspace as workspace;

use super::guest::{COUNTING_NO_SLEEP, count_instructions, numbers};
use super::{Figure, median};
use crate::optimised;

const EXTEND_TARGET: u64 = 20_000;
/// The sizes in the paper's Table 3.
const SIZES: [u64; 6] = [2, 512, 1 << 10, 16 << 10, 128 << 10, 1 << 20];
const NANOSECONDS_AN_INSTRUCTION: u64 = 16;
/// One with each kind of hook.
const KERNELS: [&str; 2] = ["6.12", "6.1"];
/// The hundredths that measuring may add to each.
const TARGETS: [(&str, u64); 2] = [("open", 2), ("exec", 1)];
const ENTRIES: [u64; 2] = [100_000, 1_000_000];

pub fn measure() -> Result<Vec<Figure>> {
    let mut figures = extend()?;
    for kernel in KERNELS {
        figures.extend(linux(kernel)?);
    }
    figures.extend(replay()?);
    Ok(figures)
}

fn extend() -> Result<Vec<Figure>> {
    progress("Measuring", "an extend");
    let guest = workspace::build("bartizan-test-guests", "test-guest")?;
    let console = count_instructions(&format!(
        "board = 'qemu-virt'\n[measurement]\njudge = false\n[domain.base]\nkernel = {guest:?}\nmemory = '1MiB'\nrole = 'base'\n\
         cores = [0]\ncmdline = 'policy time-extend; off'"
    ))?;
    let figure = |(length, target)| {
        let [cost] = numbers(&console, &format!("measured extend {length} "))?;
        Ok(Figure::new(
            format!("measure/extend/{length}-byte-name"),
            cost,
            "instructions",
            target,
        ))
    };
    [(64, Some(EXTEND_TARGET)), (MAX_NAME, None)]
        .into_iter()
        .map(figure)
        .collect()
}

/// What `opens` prints in a Linux on one core, with these further `tables`.
fn opens(kernel: &str, tables: &str) -> Result<String> {
    let program = File::program(
        "/bin/opens",
        fs::read(workspace::build("bartizan-loads", "opens")?)?,
    );
    let text = format!(
        "board = 'qemu-virt'\n{tables}\n[domain.linux]\nrole = 'base'\nkernel = 'debian:{kernel}'\nmemory = '512MiB'\n\
         cores = [0]\ndevices = []\ncmdline = 'quiet cryptomgr.notests'"
    );
    let mut options = Options {
        qemu_arguments: COUNTING_NO_SLEEP.map(Into::into).into(),
        ..Options::default()
    };
    options.sources.edits.push(Arc::new(move |initramfs| {
        initramfs.files.push(program.clone())
    }));
    let sizes = SIZES.map(|size| size.to_string()).join(" ");
    let mut machine = Machine::new(Session::start(
        System::parse(&text, "bench.toml")?,
        &options,
    )?);
    machine.run(&format!("opens {sizes}"))
}

fn linux(kernel: &str) -> Result<Vec<Figure>> {
    progress(
        "Measuring",
        format_args!("opens and execs on {kernel}, with and without the hooks"),
    );
    let plain = opens(kernel, "")?;
    let measured = opens(kernel, "[measurement]")?;
    let loads = SIZES.into_iter().flat_map(|size| {
        ["cached", "new", "extended"].map(|kind| (format!("{kind}/{size}"), None))
    });
    let rows = loads.chain(TARGETS.map(|(row, target)| (row.into(), Some(target))));
    let figure = |(row, target): (String, Option<u64>)| {
        let cost = |console| {
            numbers(console, &format!("{row} ")).map(|[time]| time / NANOSECONDS_AN_INSTRUCTION)
        };
        let without = cost(&plain)?;
        let figure = Figure::new(
            format!("measure/{kernel}/{row}"),
            cost(&measured)?.saturating_sub(without),
            "instructions added",
            target.map(|hundredths| without * hundredths / 100),
        );
        Ok(figure.beside("unmeasured", without))
    };
    rows.map(figure).collect()
}

/// The median of three runs, in milliseconds.
fn time(command: &mut Command) -> Result<u64> {
    let run = |_| {
        let start = Instant::now();
        command::output(command).map(|_| start.elapsed().as_millis() as u64)
    };
    Ok(median((0..3).map(run).collect::<Result<_>>()?))
}

fn replay() -> Result<Vec<Figure>> {
    let folder = tempfile::tempdir()?;
    let tool = optimised("bartizan")?;
    let mut figures = Vec::new();
    let mut each = Vec::new();
    for count in ENTRIES {
        progress("Measuring", format_args!("a replay of {count} entries"));
        let mut list = Vec::new();
        let mut register = [0; _];
        for number in 0..count {
            let name = format!("/usr/lib/aarch64-linux-gnu/library-{number}.so");
            let entry = Entry {
                digest: register,
                name: name.as_bytes(),
            };
            register = extended(&register, &template_hash(&entry));
            list.extend(ima::binary_record(&entry));
        }
        let line = |index| {
            format!(
                "PCR-{index:02}: {}\n",
                hex::encode(if index == ima::REGISTER {
                    register
                } else {
                    [0; _]
                })
            )
        };
        fs::write(
            folder.path().join("registers"),
            String::from_iter((0..=ima::REGISTER).map(line)),
        )?;
        fs::write(folder.path().join("list"), list)?;

        let mut ours = Command::new(&tool);
        let mut evmctl = host::tool("evmctl", "ima-evm-utils")?;
        ours.current_dir(&folder).args(["attest", "replay", "list"]);
        evmctl
            .current_dir(&folder)
            .args(["ima_measurement", "--pcrs", "sha256,registers", "list"]);
        ensure!(
            command::output(&mut ours)?.contains(&hex::encode(register)),
            "the replay is wrong"
        );
        let ours = time(&mut ours)?;
        let theirs = time(&mut evmctl)?;
        figures.push(
            Figure::new(
                format!("measure/replay/{count}"),
                ours,
                "milliseconds",
                Some(theirs),
            )
            .beside("evmctl", theirs),
        );
        each.push(ours * 1_000_000 / count);
    }
    let linear = Figure::new(
        "measure/replay/each".into(),
        each[1],
        "nanoseconds an entry",
        Some(each[0] * 5 / 4),
    );
    figures.push(linear.beside("in a tenth", each[0]));
    Ok(figures)
}
