//! Recordings of a made-up core, and the advice that follows. The suite `tool` profiles real guests.

use std::collections::{BTreeMap, BTreeSet};

use bartizan_abi::image::{PAGE, Pins, Span};
use bartizan_abi::machine::{GIC_CPU, RAM};

use crate::{Advice, Core, Recorder, Register, Section, Subject};

const MEMORY: u64 = 4 << 20;
/// The pages of the vectors, and of the code that is interrupted.
const VECTORS: u64 = 1;
const THREAD: u64 = 2;

#[derive(Default)]
struct Fake {
    is_masked: bool,
    /// With any, the MMU is on, with three levels of tables from page 100.
    descriptors: BTreeMap<u64, u64>,
}

impl Core for Fake {
    fn register(&self, register: Register) -> u64 {
        match register {
            Register::Pstate => u64::from(self.is_masked) << 7,
            Register::SctlrEl1 => u64::from(!self.descriptors.is_empty()),
            Register::TcrEl1 => 25,
            Register::Ttbr0El1 | Register::Ttbr1El1 => RAM + 100 * PAGE,
            Register::VbarEl1 => RAM + VECTORS * PAGE,
            Register::ElrEl1 => RAM + THREAD * PAGE,
        }
    }

    fn read(&self, offset: u64) -> Option<u64> {
        (offset < MEMORY).then(|| self.descriptors.get(&offset).copied().unwrap_or(0))
    }
}

struct Run<'a> {
    core: Fake,
    recorder: Recorder<&'a mut Vec<u8>>,
}

impl Run<'_> {
    fn execute(&mut self, offset: u64, is_masked: bool) {
        self.core.is_masked = is_masked;
        self.recorder.execute(&self.core, RAM + offset, offset);
    }

    fn write(&mut self, page: u64) {
        (self.recorder).access(&self.core, RAM + page * PAGE, Some(page * PAGE), true);
    }

    fn interrupt(&mut self) {
        self.execute(VECTORS * PAGE + 0x280, true);
    }
}

/// The advice for a domain that boots, zeroes page 9, unmasks and then does `work`.
fn advice(sections: &[(&str, u64, u64)], work: impl FnOnce(&mut Run<'_>)) -> Advice {
    let mut trace = Vec::new();
    let mut run = Run {
        core: Fake::default(),
        recorder: Recorder::new(&mut trace, MEMORY, RAM),
    };
    run.execute(0, true);
    run.write(9);
    run.execute(THREAD * PAGE, false);
    work(&mut run);
    let section = |&(name, page, pages): &(&str, u64, u64)| Section {
        name: name.into(),
        span: Span::new(RAM + page * PAGE, pages * PAGE),
    };
    let subject = Subject {
        name: "a".into(),
        memory: MEMORY,
        sections: sections.iter().map(section).collect(),
        policy: None,
    };
    Advice::new(subject, &trace).unwrap()
}

#[test]
fn a_handler_is_pinned_though_it_unmasks_and_the_thread_that_it_switches_to_is_not() {
    let advice = advice(&[], |run| {
        run.interrupt();
        run.execute(3 * PAGE, false);
        run.write(20);
        run.recorder.access(&run.core, GIC_CPU + 0x10, None, true);
        run.execute(4 * PAGE, false);
        run.write(21);
        run.execute(5 * PAGE, true);
    });
    assert_eq!(advice.pins.pages, BTreeSet::from([1, 3, 5, 20]));
}

#[test]
fn a_spurious_interrupt_ends_at_its_return() {
    let advice = advice(&[], |run| {
        run.interrupt();
        run.recorder.exception_return();
        run.execute(THREAD * PAGE, false);
        run.write(20);
    });
    assert_eq!(advice.pins.pages, BTreeSet::from([1]));
}

#[test]
fn each_table_on_the_way_to_a_page_is_pinned() {
    let advice = advice(&[], |run| {
        let table = |page| RAM + page * PAGE + 3;
        let descriptors = [(100 * PAGE + 8, table(102)), (102 * PAGE, table(104))];
        run.core.descriptors = descriptors.into();
        run.write(20);
    });
    assert_eq!(advice.pins.pages, BTreeSet::from([100, 102, 104]));
}

#[test]
fn a_section_is_named_unless_it_is_large_and_little_used_or_oddly_named() {
    let sections = [
        ("text", 0, 8),
        ("idle", 8, 2),
        ("a\"b", 10, 1),
        ("heap", 16, 500),
    ];
    let advice = advice(&sections, |run| {
        run.interrupt();
        run.write(10);
        run.write(40);
    });
    let pin = r#"pin = ["text", { address = 0x4000a000, size = "4KiB" }, { address = 0x40028000, size = "4KiB" }]"#;
    assert!(advice.to_string().contains(pin), "{advice}");
}

#[test]
fn scattered_pages_are_joined_into_as_many_ranges_as_an_image_holds() {
    let pages = || (0..30).map(|number| 20 + number * number + number);
    let advice = advice(&[], |run| {
        run.interrupt();
        pages().for_each(|page| run.write(page));
    });
    assert_eq!(advice.pins.ranges.len(), Pins::CAPACITY);
    assert!(pages().all(|page| advice.pins.pages.contains(&(page as u32))));
}

#[test]
fn the_pool_holds_a_loop_but_not_what_is_used_once() {
    let advice = advice(&[], |run| {
        (200..700).for_each(|page| run.write(page));
        (0..100)
            .flat_map(|_| 20..60)
            .for_each(|page| run.write(page));
    });
    assert!(advice.costs[0].repeats > 1000, "{advice}");
    assert!((48..=128).contains(&advice.advised().frames), "{advice}");
}
