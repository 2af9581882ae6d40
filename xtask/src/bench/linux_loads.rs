//! EL2's share of all instructions while a Linux on four cores works its network, its disk and its
//! scheduler: as a base, and as Xen's dom0 with the same kernel, files and devices.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use bartizan_emulator::network::{self, Network};
use bartizan_harness::Boot;
use bartizan_harness::workload::debian_program;
use bartizan_initramfs::{Command, File, Initramfs};
use bartizan_process::cleanup::Group;
use bartizan_process::progress;
use bartizan_workspace as workspace;

use super::Figure;
use super::guest::COUNTING;
use super::levels::{self, Executed};
use crate::peers::{Linux, escaped};

/// In the order of the script.
const LOADS: [&str; 3] = ["network", "disk", "hackbench"];
const CORES: u32 = 4;
const MEBIBYTES: u32 = 256;
/// A base's PCI interrupts are INTx, so dom0's are made the same.
const CMDLINE: &str = "nokaslr pci=nomsi";
const DISK_SIZE: u64 = 16 << 20;

pub fn measure() -> Result<Vec<Figure>> {
    let port = echo_server()?;
    let mut files = debian_program("rt-tests", "usr/bin/hackbench")?;
    let program = fs::read(workspace::build("bartizan-loads", "counted")?)?;
    files.push(File::program("/bin/counted", program));
    let script = format!(
        "set -e; [ $(nproc) = {CORES} ]
        counted network {}:{port}
        counted disk /dev/vda
        counted run hackbench --groups 4 --loops 20",
        network::HOST
    );
    let equip = move |initramfs: &mut Initramfs| {
        initramfs.files.extend(files.clone());
        initramfs.load = ["virtio_pci", "virtio_net", "virtio_blk"]
            .map(String::from)
            .into();
        initramfs.command = Some(Command::new(&*script));
    };
    let uplink = network::Options {
        host_ports: vec![port],
        ..network::Options::default()
    };
    let linux = Linux::new(CORES, MEBIBYTES, CMDLINE, &equip)?;

    let mut figures = Vec::new();
    for gic in [2, 3] {
        progress("Measuring", format!("Linux under load with GICv{gic}"));
        let boot = Boot::new(&format!(
            "[domain.linux]\nrole = 'base'\nkernel = 'debian:6.1'\nmemory = '{MEBIBYTES}MiB'\n\
             cores = '0-{}'\ncmdline = '{CMDLINE}'",
            CORES - 1
        ));
        let boot = boot.gic(gic).initramfs(equip.clone());
        let boot = boot.options(|options| options.network = uplink.clone());
        let disk = boot.system()?.qemu_disk_device();
        let disk = disk.context("the board has no disk")?;

        let ours = count(disk, |_, arguments| {
            let mut machine = boot.qemu(arguments).deadline(600).quiet().start()?;
            machine.timeout *= 5;
            machine.wait_for_exit()?;
            Ok(machine.console().to_owned())
        })?;
        let xen = count(disk, |folder, mut arguments| {
            let forwarder = workspace::build("bartizan-proxy", "bartizan-proxy")?;
            arguments.extend(Network::new(folder, forwarder, uplink.clone())?.qemu_args());
            linux.under_xen(gic, &Vec::from_iter(arguments.iter().map(String::as_str)))
        })?;
        for (name, (ours, xen)) in LOADS.iter().zip(ours.into_iter().zip(xen)) {
            let share = |executed: Executed| executed.el2 * 1_000_000 / executed.all;
            let name = format!("linux-loads/gicv{gic}/{name}");
            let unit = "at EL2 in a million instructions";
            let figure = Figure::new(name, share(ours), unit, Some(share(xen) / 3));
            figures.push(figure.beside("xen", share(xen)));
        }
    }
    Ok(figures)
}

/// Has `run` boot Linux with a scratch folder and QEMU's arguments for the counting and for a `disk`.
/// It returns the console.
fn count(
    disk: &str,
    run: impl FnOnce(&Path, Vec<String>) -> Result<String>,
) -> Result<[Executed; LOADS.len()]> {
    let scratch = Group::new()?;
    let [log, image] = ["counts", "disk"].map(|name| scratch.folder().join(name));
    fs::File::create(&image)?.set_len(DISK_SIZE)?;
    let drive = format!("if=none,id=disk,format=raw,file={}", escaped(&image));
    let device = format!("{disk},drive=disk,addr=2");
    let mut arguments = levels::counted_to(&log)?;
    // Skipping idle time would run Linux's clock far ahead whenever it waits for the host.
    arguments.extend(COUNTING.map(String::from));
    arguments.extend(["-drive", &drive, "-device", &device].map(String::from));
    let console = run(scratch.folder(), arguments)?;
    levels::read(&log).with_context(|| format!("the loads did not all end:\n{console}"))
}

/// Returns whatever comes to a port on loopback, until this process ends. A connection that fails is
/// closed, and that fails the load.
fn echo_server() -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    let echo = |stream: io::Result<TcpStream>| {
        let stream = stream?;
        stream.set_nodelay(true)?;
        io::copy(&mut &stream, &mut &stream)
    };
    thread::spawn(move || {
        for stream in listener.incoming() {
            thread::spawn(move || echo(stream));
        }
    });
    Ok(port)
}
