//! What a trace comes to. It displays as TOML, with its reasons in comments.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use bartizan_abi::image::PAGE;
use bartizan_abi::pager::{MIN_FRAMES, Policy};

use crate::pins::{self, Choice, Section};
use crate::recorder::MAX_ACCESSES;
use crate::replay::{Cost, replay};
use crate::trace::{Event, events};

/// The pool that is advised is the smallest in which no more than one fault in this many is a repeat.
const FAULTS_PER_REPEAT: u64 = 10;
/// Or in which no more than one change of page in this many is, since a busy guest hardly feels those.
const CHANGES_PER_REPEAT: u64 = 10_000;

/// The domain that was traced.
pub struct Subject {
    /// Its name.
    pub name: String,
    /// Its RAM, in bytes.
    pub memory: u64,
    /// The sections of its program, if that is an ELF file.
    pub sections: Vec<Section>,
    /// Its replacement policy, if its system file has it paged already.
    pub policy: Option<Policy>,
}

/// How to page a domain.
pub struct Advice {
    subject: Subject,
    pub(crate) pins: Choice,
    /// For rising sizes of pool, of which the last holds every page that was used.
    pub(crate) costs: Vec<Cost>,
    /// How many reads and writes the trace has.
    changes: u64,
    took_interrupts: bool,
    was_cut_short: bool,
}

impl Advice {
    /// Reads a `trace` of `subject`. If that gives no advice, the error is a clause that says why.
    pub fn new(subject: Subject, trace: &[u8]) -> Result<Self, &'static str> {
        if !events(trace).any(|event| event == Event::Boot) {
            return Err("it had not started when the run ended");
        }
        let granules = BTreeSet::from_iter(events(trace).filter_map(|event| match event {
            Event::Urgent(granule) | Event::Table(granule) => Some(granule),
            _ => None,
        }));
        let pins = pins::choose(&granules, &subject.sections, subject.memory);
        let pages = subject.memory / PAGE;
        if pins.pages.len() as u64 + MIN_FRAMES > pages {
            return Err("the smallest pool for it would be larger than its `memory`");
        }

        let mut used = BTreeSet::new();
        let paged = Vec::from_iter(events(trace).filter(|event| match *event {
            Event::Read(page) | Event::Write(page) if !pins.pages.contains(&page) => {
                used.insert(page);
                true
            }
            other => other == Event::Boot,
        }));
        let policy = subject.policy.unwrap_or(Policy::ScanResistant);
        let cost = |frames| replay(&paged, pages as usize, frames, policy);
        Ok(Self {
            costs: pool_sizes(used.len() as u64).map(cost).collect(),
            changes: events(trace)
                .filter(|it| matches!(it, Event::Read(_) | Event::Write(_)))
                .count() as u64,
            took_interrupts: events(trace).any(|event| matches!(event, Event::Urgent(_))),
            was_cut_short: events(trace).any(|event| event == Event::Full),
            subject,
            pins,
        })
    }

    pub(crate) fn advised(&self) -> Cost {
        let is_enough = |cost: &&Cost| {
            cost.repeats <= (cost.faults / FAULTS_PER_REPEAT).max(self.changes / CHANGES_PER_REPEAT)
        };
        *self
            .costs
            .iter()
            .find(is_enough)
            .expect("the last has no repeats")
    }

    fn local(&self, cost: Cost) -> String {
        kib((self.pins.pages.len() as u64 + cost.frames) * PAGE)
    }
}

/// From the smallest pool up, two for each doubling, and then one of all the `used` pages.
fn pool_sizes(used: u64) -> impl Iterator<Item = u64> {
    let steps =
        (0..).flat_map(|doublings| [MIN_FRAMES, MIN_FRAMES * 4 / 3].map(|it| it << doublings));
    steps
        .take_while(move |&frames| frames < used)
        .chain([used.max(MIN_FRAMES)])
}

fn kib(bytes: u64) -> String {
    format!("{}KiB", bytes >> 10)
}

impl Display for Advice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = &self.subject.name;
        let pinned = kib(self.pins.pages.len() as u64 * PAGE);
        writeln!(
            f,
            "# Paging profile of `{name}`. It holds for what the domain did in this run."
        )?;
        if self.took_interrupts {
            writeln!(
                f,
                "# The pins, of {pinned}, cover its handlers, its masked code and its tables."
            )?;
        } else {
            writeln!(
                f,
                "# It ran no handler and masked nothing after start-up, so little is pinned."
            )?;
        }
        if !self.pins.ranges.is_empty() {
            writeln!(
                f,
                "# An address holds only for this build: profile the next one again."
            )?;
        }
        if self.was_cut_short {
            writeln!(
                f,
                "# The faults are those of its first {MAX_ACCESSES} changes of page."
            )?;
        }
        writeln!(
            f,
            "#\n# {:>10} {:>10} {:>10} {:>12}",
            "local", "faults", "repeats", "write-backs"
        )?;
        let advised = self.advised();
        for &cost in &self.costs {
            let Cost {
                faults,
                repeats,
                write_backs,
                ..
            } = cost;
            let local = self.local(cost);
            let mark = if cost == advised { "  <-" } else { "" };
            writeln!(
                f,
                "# {local:>10} {faults:>10} {repeats:>10} {write_backs:>12}{mark}"
            )?;
        }

        match self.subject.policy {
            Some(_) => writeln!(f, "#\n# Replace these two keys of its `paging`.")?,
            None => writeln!(f, "[domain.{name}.paging]\nmode = \"sealed\"")?,
        }
        let sections = self.pins.sections.iter().map(|name| format!("\"{name}\""));
        let ranges = (self.pins.ranges.iter()).map(|span| {
            format!(
                "{{ address = {:#x}, size = \"{}\" }}",
                span.start,
                kib(span.size)
            )
        });
        writeln!(f, "local = \"{}\"", self.local(advised))?;
        writeln!(
            f,
            "pin = [{}]",
            Vec::from_iter(sections.chain(ranges)).join(", ")
        )
    }
}
