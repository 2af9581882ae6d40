//! QEMU's log of every exception that its cores take, read while it grows.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::BufRead;
use std::path::Path;

/// QEMU's event for a read of a GICv3's `ICC_IAR1_EL1`. A guest's read is virtual, and has another.
const ACKNOWLEDGE: &str = "gicv3_icc_iar1_read";

/// The arguments with which QEMU writes that log to `path`.
pub fn logged_to(path: &Path) -> Vec<OsString> {
    let events = format!("int,trace:{ACKNOWLEDGE}");
    vec!["-d".into(), events.into(), "-D".into(), path.into()]
}

#[derive(Default)]
pub struct Exception {
    pub core: usize,
    /// As QEMU calls it, such as `Virtual IRQ`.
    pub kind: String,
    pub is_exit: bool,
    /// Where it returns to.
    pub link: String,
}

/// One core's exceptions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub system_calls: u64,
    /// Interrupts that the guest took.
    pub interrupts: u64,
    /// Entries to EL2 for an interrupt, and for anything else.
    interrupt_exits: u64,
    other_exits: u64,
}

impl Tally {
    pub fn count(&mut self, exception: &Exception) {
        match (exception.kind.as_str(), exception.is_exit) {
            ("IRQ", true) => self.interrupt_exits += 1,
            (_, true) => self.other_exits += 1,
            ("Virtual IRQ", _) => self.interrupts += 1,
            ("SVC", _) => self.system_calls += 1,
            _ => {}
        }
    }

    /// Exits that brought the guest no interrupt. It may be too many, since a guest can take two
    /// interrupts in one exception.
    pub fn needless_exits(&self) -> u64 {
        self.other_exits + self.interrupt_exits.saturating_sub(self.interrupts)
    }
}

/// Ends where the log does, and goes on from there when it is asked again.
pub struct Log<R> {
    reader: R,
    line: String,
    described: Option<Exception>,
    /// With a GICv3, how often EL2 has acknowledged each interrupt so far, by core and INTID.
    pub acknowledged: BTreeMap<(usize, u32), u64>,
}

impl<R: BufRead> Log<R> {
    pub fn new(reader: R) -> Self {
        Self {
            reader,
            line: String::new(),
            described: None,
            acknowledged: BTreeMap::new(),
        }
    }
}

impl<R: BufRead> Iterator for Log<R> {
    type Item = Exception;

    fn next(&mut self) -> Option<Exception> {
        loop {
            self.reader.read_line(&mut self.line).ok()?;
            let line = self.line.strip_suffix('\n')?.to_owned();
            self.line.clear();
            if let Some(taken) = line.strip_prefix("Taking exception ") {
                let (kind, core) = taken.split_once('[')?.1.split_once("] on CPU ")?;
                self.described = Some(Exception {
                    core: core.parse().ok()?,
                    kind: kind.to_owned(),
                    ..Exception::default()
                });
            } else if let Some((_, read)) = line.split_once(ACKNOWLEDGE) {
                let (core, intid) = read.split_once(" cpu 0x")?.1.split_once(" value 0x")?;
                let core = usize::from_str_radix(core, 16).ok()?;
                let intid = u32::from_str_radix(intid, 16).ok()?;
                *self.acknowledged.entry((core, intid)).or_default() += 1;
            } else if let Some(exception) = &mut self.described {
                if line.starts_with("...from EL") {
                    exception.is_exit = line.ends_with("to EL2");
                } else if let Some(link) = line.strip_prefix("...with ELR ") {
                    exception.link = link.to_owned();
                    return self.described.take();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_exit_that_gives_the_guest_an_interrupt_is_excused() {
        let taken = [
            ("2 [SVC] on CPU 0", "EL0 to EL1"),
            ("4 [Data Abort] on CPU 0", "EL1 to EL2"),
            ("5 [IRQ] on CPU 0", "EL0 to EL2"),
            ("5 [IRQ] on CPU 0", "EL0 to EL2"),
            ("5 [IRQ] on CPU 1", "EL1 to EL2"),
            ("14 [Virtual IRQ] on CPU 0", "EL0 to EL1"),
        ];
        let text = String::from_iter(taken.map(|(what, levels)| {
            format!("Taking exception {what}\n...from {levels}\n...with ELR 0x10\n")
        }));
        let mut tallies = [Tally::default(); 2];
        Log::new(text.as_bytes()).for_each(|exception| tallies[exception.core].count(&exception));
        let figures = tallies.map(|it| (it.system_calls, it.needless_exits()));
        assert_eq!(figures, [(1, 2), (0, 1)]);
    }

    #[test]
    fn the_interrupts_that_el2_acknowledges_are_counted_by_core_and_number() {
        let text = String::from_iter([(1, 27), (0, 0), (1, 27)].map(|(core, intid)| {
            format!("{ACKNOWLEDGE} GICv3 ICC_IAR1 read cpu {core:#x} value {intid:#x}\n")
        }));
        let mut log = Log::new(text.as_bytes());
        assert!(log.next().is_none());
        assert_eq!(log.acknowledged, [((0, 0), 1), ((1, 27), 2)].into());
    }
}
