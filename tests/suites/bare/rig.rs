//! A system of test guests: a `subject` that takes commands, and neighbours that watch themselves.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bartizan_abi::image::{PAGE, Span, flag};
use bartizan_harness::{Boot, Machine, Result, binary, promotion};

use crate::checks::all_passed;

/// Where [`Rig::with_neighbours`] puts the subject's mailbox.
pub const MAILBOX: u64 = 0x0A00_0000;
const MAILBOX_INTID: u32 = 48;

/// The keys of a domain that a test makes fault again and again.
pub const ALWAYS_RESTARTS: &str =
    "on_fault = 'restart'\nmax_restarts = 'unlimited'\nrestart_delay = '0ms'";

/// The test guest, an arm64 `Image`.
pub fn guest() -> Result<PathBuf> {
    binary("bartizan-test-guests", "test-guest")
}

/// The table for a domain that runs the test guest, with further `keys`.
pub fn domain(name: &str, cores: &[u8], commands: &str, keys: &str) -> Result<String> {
    let kernel = guest()?;
    Ok(format!(
        "[domain.{name}]\nkernel = {kernel:?}\nmemory = '4MiB'\ncores = {cores:?}\n\
         cmdline = {commands:?}\n{keys}\n"
    ))
}

/// The number that follows the first `label` in `text`, in hexadecimal if `label` ends with `0x`.
pub fn number_after(text: &str, label: &str) -> Result<u64> {
    let radix = if label.ends_with("0x") { 16 } else { 10 };
    let parts = text.split_once(label);
    let (_, rest) = parts.with_context(|| format!("there is no {label:?} in {text:?}"))?;
    let digits = rest.split(|c: char| !c.is_digit(radix)).next();
    Ok(u64::from_str_radix(digits.unwrap_or_default(), radix)?)
}

/// The whole lines of `console` that carry the tag of `name`, without it.
pub fn lines_of<'a>(console: &'a str, name: &str) -> impl DoubleEndedIterator<Item = &'a str> {
    let tag = format!("[{name}] ");
    let lines = console.split_inclusive('\n');
    lines.filter_map(move |line| line.strip_suffix('\n')?.strip_prefix(&tag))
}

/// A witness's counts, by name.
pub type Report = BTreeMap<String, u64>;

fn parse_report(line: &str) -> Option<Report> {
    let parse = |word: &str| {
        let (name, count) = word.split_once('=')?;
        Some((name.to_owned(), count.parse().ok()?))
    };
    let words = line.strip_prefix("witness ")?.split(' ');
    let report: Report = words.map(parse).collect::<Option<_>>()?;
    report.contains_key("leaks").then_some(report)
}

/// What the console showed while the subject ran one command.
pub struct Reply {
    /// The subject's own output, without line ends: the console breaks a line that stalls.
    pub said: String,
    /// The hypervisor's lines, without their tag.
    pub hypervisor: Vec<String>,
}

pub struct Rig {
    pub machine: Machine,
    is_tagged: bool,
    /// How much of the console earlier replies have covered.
    read: usize,
}

impl Rig {
    /// Boots a system whose first domain is called `subject`.
    pub fn start(boot: Boot) -> Result<Self> {
        let machine = boot.start()?;
        Ok(Self {
            is_tagged: machine.system().base().is_none(),
            machine,
            read: 0,
        })
    }

    /// A subject that is ready for a command. It has the real-time clock, and four cores that it
    /// numbers unlike the board.
    pub fn alone(gic: u32) -> Result<Self> {
        Self::alone_with(gic, |boot| boot)
    }

    /// As [`Rig::alone`], after `adjust`.
    pub fn alone_with(gic: u32, adjust: impl FnOnce(Boot) -> Boot) -> Result<Self> {
        let system = domain("subject", &[2, 0, 3, 1], "", "devices = ['rtc']")?;
        let mut rig = Self::start(adjust(Boot::new(&system).gic(gic)))?;
        rig.reply()?;
        Ok(rig)
    }

    /// The same guest on the same QEMU, with no hypervisor beneath it.
    pub fn without_hypervisor(gic: u32) -> Result<Self> {
        let boot = Boot::new(&domain("subject", &[0], "", "")?).gic(gic);
        let boot = boot.qemu(["-machine", "virtualization=off", "-kernel"]);
        let mut rig = Self::start(boot.qemu([guest()?]))?;
        rig.is_tagged = false;
        rig.reply()?;
        Ok(rig)
    }

    /// A subject with two cores and further `keys`, beside a `witness` that owns the real-time
    /// clock and a `monitor` that is a witness too. All are ready.
    pub fn with_neighbours(gic: u32, keys: &str) -> Result<Self> {
        let mut rig = Self::start_with_monitor(Self::trio(gic, keys, "witness")?)?;
        // In this order, so that no later reply holds the news of their start.
        rig.neighbours_are_well()?;
        rig.reply()?;
        Ok(rig)
    }

    /// The system of [`Rig::with_neighbours`], with other `commands` for the monitor.
    pub fn trio(gic: u32, keys: &str, commands: &str) -> Result<Boot> {
        let system = [
            domain("subject", &[3, 0], "", keys)?,
            domain("witness", &[1], "witness", "devices = ['rtc']")?,
            domain("monitor", &[2], commands, "")?,
        ];
        Ok(Boot::new(&system.concat()).gic(gic))
    }

    /// Boots a [`Rig::trio`], and waits for nothing.
    pub fn start_with_monitor(trio: Boot) -> Result<Self> {
        let mut rig = Self::start(trio.qemu(["-S"]))?;
        rig.promote_monitor()?;
        Ok(rig)
    }

    fn promote_monitor(&mut self) -> Result<()> {
        let unused = self.machine.image().span().end().next_multiple_of(PAGE);
        let rules = "allow monitor_t subject_t:memory read; allow monitor_t subject_t:console use;
            allow monitor_t hypervisor_t:payload load;
            allow monitor_t hypervisor_t:measurement quote;";
        promotion::monitor(&mut self.machine, "monitor", rules, |domains| {
            let [subject, _, monitor] = domains else {
                panic!("this is no trio");
            };
            subject.emulated.mailbox = MAILBOX;
            subject.emulated.mailbox_intid = MAILBOX_INTID;
            monitor.flags |= flag::READS_MEMORY;
            monitor.tables = Span::new(unused, monitor.table_bytes(Some(subject)));
        })
    }

    /// Waits until the subject has said `word`, and returns all since the last reply.
    pub fn reply_up_to(&mut self, word: &str) -> Result<Reply> {
        let from = self.read;
        let is_tagged = self.is_tagged;
        let (reply, read) = self.machine.wait_until(word, |transcript| {
            let console = transcript.console();
            let fresh = &console[from..console.rfind('\n')? + 1];
            let said: String = if is_tagged {
                lines_of(fresh, "subject").collect()
            } else {
                fresh
                    .lines()
                    .filter(|line| !line.starts_with('['))
                    .collect()
            };
            let hypervisor = lines_of(fresh, "hv").map(str::to_owned).collect();
            let is_over = said.contains(word) || said.contains("guest panic");
            is_over.then_some((Reply { said, hypervisor }, from + fresh.len()))
        })?;
        self.read = read;
        ensure!(!reply.said.contains("guest panic"), "{}", reply.said);
        Ok(reply)
    }

    /// Waits until the subject is ready for a command, whether or not it has booted again.
    pub fn reply(&mut self) -> Result<Reply> {
        self.reply_up_to("ready")
    }

    pub fn send(&mut self, command: &str) -> Result<()> {
        self.machine.send(format!("{command}\n"))
    }

    pub fn run(&mut self, command: &str) -> Result<Reply> {
        self.send(command)?;
        self.reply().with_context(|| format!("in `{command}`"))
    }

    /// Runs a command that the hypervisor must have nothing to say about.
    pub fn run_quietly(&mut self, command: &str) -> Result<String> {
        let Reply { said, hypervisor } = self.run(command)?;
        let is_news = |line: &String| !line.ends_with(" started");
        ensure!(
            !hypervisor.iter().any(is_news),
            "`{command}`: {hypervisor:?}"
        );
        Ok(said)
    }

    /// Runs groups of the guest's own checks, all of which must pass.
    pub fn check(&mut self, groups: &str) -> Result<()> {
        for group in groups.split(' ') {
            let said = self.run_quietly(&format!("check {group}"))?;
            all_passed(group, &said)?;
        }
        Ok(())
    }

    /// The address of a word of the canary in a neighbour's RAM.
    pub fn canary(&mut self, name: &str) -> Result<u64> {
        let address = self.ram(name)?.start + 0x20_0128;
        ensure!(self.machine.read_memory(address, 8)? == b"canary!\n");
        Ok(address)
    }

    /// Where a domain's RAM is in physical memory.
    pub fn ram(&self, name: &str) -> Result<Span> {
        let placement = self.machine.system().layout().domain(name);
        Ok(placement.context("no such domain")?.ram[0].host)
    }

    /// Waits for a report that a witness began after this call, in which each of the counts in
    /// `rising` has risen. It must never have noticed harm, nor booted twice.
    pub fn witness_is_well(&mut self, name: &str, rising: &[&str]) -> Result<Report> {
        let from = self.machine.console().rfind('\n').map_or(0, |end| end + 1);
        let report = self.machine.wait_until(name, |transcript| {
            let mut reports =
                lines_of(&transcript.console()[from..], name).filter_map(parse_report);
            let first = reports.next()?;
            let last = reports.next_back()?;
            let has_risen = |&count: &&str| last[count] > first[count];
            rising.iter().all(has_risen).then_some(last)
        })?;
        for harm in ["strays", "damage", "meddled", "leaks"] {
            ensure!(report[harm] == 0, "the {name} was harmed: {report:?}");
        }
        let about_it = lines_of(self.machine.console(), "hv").filter(|line| line.contains(name));
        let about_it: Vec<_> = about_it.collect();
        ensure!(about_it == [format!("{name} started")], "{about_it:?}");
        Ok(report)
    }

    /// Checks both neighbours, and returns the monitor's report.
    pub fn neighbours_are_well(&mut self) -> Result<Report> {
        self.witness_is_well("witness", &["ticks", "chimes"])?;
        self.witness_is_well("monitor", &["ticks"])
    }
}
