//! A watched Linux, and a debugger's view of it.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, ensure};
use bartizan_abi::integrity::Header;
use bartizan_abi::wire::Source;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::machine::Paused;
use bartizan_harness::{Boot, Machine, Result, kernel_map, modules, watched_address, workload};
use bartizan_initramfs::File;
use bartizan_kernel_map::{KernelMap, Rules};

const FINDING: &str = "[kernel] finding: ";
/// The bits of a table's entry that hold an address.
pub const ADDRESS: u64 = (1 << 48) - 4096;

/// A booted Linux, with what its monitor knows of its kernel.
pub struct Guest {
    machine: Machine,
    map: KernelMap,
    /// What the payload was told.
    pub header: Header,
    /// The virtual address of the watched range, as Linux gives it.
    pub text: u64,
    /// The findings that have been asked for.
    expected: Vec<String>,
}

impl Guest {
    /// Boots `debian:SERIES` under a monitor with these further `rules`, and waits for admission.
    pub fn boot(series: &str, rules: &str, change: impl FnOnce(Boot) -> Boot) -> Result<Self> {
        let system = format!(
            r#"
            [domain.linux]
            role = "base"
            kernel = "debian:{series}"
            memory = "512MiB"
            cores = [0, 1, 2]

            [monitor.kernel]
            payload = "kernel-integrity"
            watch = "linux"
            core = 3
            period = "300ms"
            {rules}
            "#
        );
        let kernel = Kernel::debian(series)?;
        let strangers = [
            File::data(
                "/renamed.ko",
                modules::dummy_with(&kernel, "dummy", "other")?,
            ),
            // The pattern for its interfaces' names is one of its constants.
            File::data(
                "/altered.ko",
                modules::dummy_with(&kernel, "dummy%d", "dunny%d")?,
            ),
        ];
        let boot = Boot::new(&system).long_timeouts();
        let boot = boot.initramfs(move |initramfs| initramfs.files.extend(strangers.clone()));
        let mut machine = change(boot.initramfs(workload::equipment()?)).start()?;
        let map = kernel_map(&kernel)?;
        let linux = machine.image().contents("linux").context("no Linux")?;
        let header = map.header(linux.kernel.start, &Rules::default());
        machine.wait_for_proxy("admitted")?;
        let text = watched_address(&mut machine, &map)?;
        Ok(Self {
            machine,
            map,
            header,
            text,
            expected: Vec::new(),
        })
    }

    /// Learns where KASLR has put the kernel after a reboot.
    pub fn relocate(&mut self) -> Result<()> {
        self.text = watched_address(&mut self.machine, &self.map)?;
        Ok(())
    }

    /// The virtual address of a symbol.
    pub fn symbol(&self, name: &str) -> Result<u64> {
        let offset = self
            .map
            .symbol(name)
            .with_context(|| format!("no {name}"))?;
        Ok(self.text + (offset - self.map.watched().start))
    }

    /// The address that a file in sysfs gives.
    pub fn address_in(&mut self, path: &str) -> Result<u64> {
        let text = self.run(&format!("cut -c 3- {path}"))?;
        Ok(u64::from_str_radix(&text, 16)?)
    }

    /// Stops every core until the result is dropped.
    pub fn debugger(&mut self) -> Result<Debugger<'_>> {
        let root = self.header.watched.end();
        let mut paused = self.machine.pause()?;
        let width = 64 - (paused.register(0, "TCR_EL1")? >> 16 & 63);
        Ok(Debugger {
            paused,
            root,
            width,
        })
    }

    /// Waits for a further finding from `source` that contains `text`, and returns it.
    pub fn expect_finding(&mut self, source: Source, text: &str) -> Result<String> {
        let start = format!("{source}, address ");
        let is_new = |line: &str| self.expected.iter().all(|old| old != line);
        let line = self
            .machine
            .wait_until(&format!("{start}..{text}"), |transcript| {
                let mut findings = findings(transcript.console());
                findings
                    .find(|line| line.starts_with(&start) && line.contains(text) && is_new(line))
                    .map(str::to_owned)
            })?;
        self.expected.push(line.clone());
        Ok(line)
    }

    /// Checks that every finding so far was expected, or is from one of `sources`.
    pub fn assert_no_other_finding(&mut self, sources: &[Source]) {
        for line in findings(self.machine.console()) {
            let is_excused = sources
                .iter()
                .any(|source| line.starts_with(&source.to_string()));
            assert!(
                is_excused || self.expected.iter().any(|it| it == line),
                "{line}"
            );
        }
    }
}

fn findings(console: &str) -> impl Iterator<Item = &str> {
    let whole = console
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    whole.filter_map(|line| Some(line.split_once(FINDING)?.1.trim_end()))
}

impl Deref for Guest {
    type Target = bartizan_harness::Machine;

    fn deref(&self) -> &Self::Target {
        &self.machine
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.machine
    }
}

/// A stopped machine, by the kernel's virtual addresses.
pub struct Debugger<'a> {
    pub paused: Paused<'a>,
    root: u64,
    width: u64,
}

impl Debugger<'_> {
    fn physical_word(&mut self, at: u64) -> Result<u64> {
        Ok(u64::from_le_bytes(
            self.paused.read_memory(at, 8)?[..].try_into()?,
        ))
    }

    /// The physical addresses of the entry that maps `address`, and of the byte itself.
    fn walk(&mut self, address: u64) -> Result<(u64, u64)> {
        let mut table = self.root;
        let mut shift = 12 + (self.width - 13) / 9 * 9;
        loop {
            let at = table + 8 * ((address % (1 << self.width)) >> shift & 511);
            let entry = self.physical_word(at)?;
            ensure!(entry & 1 != 0, "{address:#x} is not mapped");
            table = entry & ADDRESS;
            if shift == 12 || entry & 2 == 0 {
                return Ok((at, table + address % (1 << shift)));
            }
            shift -= 9;
        }
    }

    pub fn physical(&mut self, address: u64) -> Result<u64> {
        Ok(self.walk(address)?.1)
    }

    pub fn read(&mut self, address: u64) -> Result<u64> {
        let at = self.physical(address)?;
        self.physical_word(at)
    }

    pub fn write(&mut self, address: u64, value: u64) -> Result<()> {
        let at = self.physical(address)?;
        self.paused.write_memory(at, &value.to_le_bytes())
    }

    /// Inverts `bits` in the page table's entry for `address`.
    pub fn flip_in_entry(&mut self, address: u64, bits: u64) -> Result<()> {
        let at = self.walk(address)?.0;
        let entry = self.physical_word(at)?;
        self.paused.write_memory(at, &(entry ^ bits).to_le_bytes())
    }

    /// Makes the neighbours of a list's `link` point past it.
    pub fn unlink(&mut self, link: u64) -> Result<()> {
        let next = self.read(link)?;
        let previous = self.read(link + 8)?;
        self.write(previous, next)?;
        self.write(next + 8, previous)
    }
}
