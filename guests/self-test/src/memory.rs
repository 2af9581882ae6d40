//! That the domain's RAM came zeroed, all the way out to the memory chips, and holds what is stored.

use crate::hardware::Ram;
use crate::report::Report;

/// The words in a cache line of 64 bytes.
const LINE: usize = 8;

/// Nothing may have used the spare RAM yet.
pub fn check(report: &mut Report) {
    let size = Ram::spare().map(|run| run.words().len() * 8).sum::<usize>() >> 10;
    let left_over = Ram::spare().find_map(|run| {
        let mut lines = run.words().step_by(LINE);
        let word = lines.find(|&word| run.uncached().read(word) != 0)?;
        Some(run.address(word))
    });
    match left_over {
        None => report.check_silicon(
            "scrub",
            true,
            format_args!("{size} KiB read as zero past the caches"),
        ),
        Some(at) => report.check("scrub", false, format_args!("{at:#x} was not zeroed")),
    }
    match Ram::spare().find_map(first_bad_address) {
        None => report.check("memory", true, format_args!("{size} KiB hold two patterns")),
        Some(at) => report.check("memory", false, format_args!("at {at:#x}")),
    }
}

/// Stores each word's own address in it, and then that with every bit flipped.
fn first_bad_address(run: Ram) -> Option<usize> {
    [0, u64::MAX].into_iter().find_map(|flip| {
        let pattern = |word| run.address(word) as u64 ^ flip;
        run.words().for_each(|word| run.write(word, pattern(word)));
        let word = run.words().find(|&word| run.read(word) != pattern(word))?;
        Some(run.address(word))
    })
}
