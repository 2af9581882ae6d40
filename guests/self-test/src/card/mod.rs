//! The SD card, through the hypervisor's filter, which shows only the card's third partition.
//!
//! Nothing is written unless the disk was made for this test, and then only to sectors that have just
//! been read and found to start with its [`MARK`].

mod host;

use bartizan_abi::machine::SELF_TEST_MARK as MARK;
use bartizan_guest::machine;
use bartizan_guest::mmio::Registers;
use bartizan_guest::timer::Timer;

use self::host::{Card, Fault, Method, SECTOR_WORDS};
use crate::hardware::Ram;
use crate::report::Report;

/// The sectors of one transfer.
const SECTORS: usize = 32;
const WORDS: usize = SECTORS * SECTOR_WORDS;
const KIB: usize = WORDS * 8 / 1024;

pub fn check(report: &mut Report, registers: Registers) {
    let card = match Card::open(registers) {
        Ok(Some(card)) => card,
        Ok(None) => {
            let why =
                format_args!("no disk answers; the hypervisor's line about the card says why");
            return report.absent("card and its filter", why);
        }
        Err(fault) => return report.check("card", false, format_args!("{fault}")),
    };
    let ram = Ram::longest();
    let [first, second] = [0, 1].map(|index| ram.part(index * WORDS..(index + 1) * WORDS));
    let size = card.sectors / 2;
    let read = card.read(0, first, Method::Pio);
    let details = format_args!("read {KIB} KiB of a disk of {size} KiB");
    judge(report, "card", read.map(|()| true), details);
    if read.is_err() {
        return;
    }

    let mut methods = &[Method::Pio, Method::Sdma][..];
    if card.has_sdma() {
        let same = reads_as(&card, first, second, Method::Sdma);
        judge(
            report,
            "card, SDMA",
            same,
            format_args!("read the same {KIB} KiB"),
        );
    } else {
        methods = &methods[..1];
        report.absent(
            "card, SDMA",
            format_args!("the controller does not offer it"),
        );
    }

    check_filter(report, &card, first, second);

    let mark = MARK
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| u64::from_le_bytes(bytes));
    let is_marked = |start| {
        mark.clone()
            .zip(start..)
            .all(|(word, at)| first.read(at) == word)
    };
    if !first.words().step_by(SECTOR_WORDS).all(is_marked) {
        let why = format_args!("the disk was not made for this test, so it is left as it is");
        return report.absent("card, writing", why);
    }
    let written = methods.iter().try_fold(true, |is_same, &method| {
        let seed = Timer::Virtual.now();
        for word in first
            .words()
            .filter(|word| word % SECTOR_WORDS >= mark.len())
        {
            first.write(
                word,
                (seed + word as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15),
            );
        }
        card.write(0, first, method)?;
        Ok(is_same && reads_as(&card, first, second, Method::Pio)?)
    });
    judge(
        report,
        "card, writing",
        written,
        format_args!("{KIB} KiB by {methods:?} read back the same"),
    );
}

/// `outcome` is whether the data were right.
fn judge(
    report: &mut Report,
    name: &str,
    outcome: Result<bool, Fault>,
    details: core::fmt::Arguments,
) {
    match outcome {
        Ok(true) => report.check(name, true, details),
        Ok(false) => report.check(name, false, format_args!("the data differ")),
        Err(fault) => report.check(name, false, format_args!("{fault}")),
    }
}

/// Whether the disk starts with `expected`.
fn reads_as(card: &Card, expected: Ram, buffer: Ram, method: Method) -> Result<bool, Fault> {
    buffer
        .words()
        .for_each(|word| buffer.write(word, !expected.read(word)));
    card.read(0, buffer, method)?;
    Ok(buffer
        .words()
        .all(|word| buffer.read(word) == expected.read(word)))
}

/// Only reads are tried, so even one that got through would not harm the card.
fn check_filter(report: &mut Report, card: &Card, expected: Ram, buffer: Ram) {
    let tries = [
        card.ignores_read(card.sectors, None),
        // With the disk's start added, this is the last sector of what lies before it.
        card.ignores_read(u32::MAX, None),
        card.ignores_read(0, Some(machine().ram[0].end - 8)),
    ];
    let refused = tries.iter().filter(|&&ignored| ignored).count();
    let all = tries.len();
    let details =
        format_args!("{refused} of {all} reads outside the disk or the domain were refused");
    if refused != all {
        return report.check("card's filter", false, details);
    }
    // A card that has stopped answering would ignore them too.
    judge(
        report,
        "card's filter",
        reads_as(card, expected, buffer, Method::Pio),
        details,
    );
}
