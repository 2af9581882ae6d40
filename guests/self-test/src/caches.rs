//! Cache maintenance on every core at once, as drivers and JITs use it.
//!
//! It goes wrong if stage 2 gives RAM the wrong attributes. Reads that are stale before the
//! maintenance show that there is a cache to test.

use bartizan_guest::cores;
use spin::Once;

use crate::board;
use crate::hardware::Ram;
use crate::report::Report;
use crate::stress::{self, Count};

/// The words in a page. Each core has one for data and one for code.
const PAGE: usize = 512;

static RAM: Once<Ram> = Once::new();
static ROUNDS: Count = Count::new();
static STALE: Count = Count::new();
static WRONG_DATA: Count = Count::new();
static WRONG_CODE: Count = Count::new();

pub fn check(report: &mut Report) {
    RAM.call_once(Ram::longest);
    let finished = stress::on_every_core(job);
    let [rounds, stale, data, code] = [&ROUNDS, &STALE, &WRONG_DATA, &WRONG_CODE].map(Count::get);
    // On silicon, no stale read means that the guest runs uncached.
    let is_good = finished && data + code == 0 && (stale != 0 || !board::is_real());
    let details = format_args!(
        "{rounds} rounds, {stale} words stale before a flush and {data} after, {code} stale instructions"
    );
    report.check_silicon("caches", is_good, details);
}

fn job() {
    let page = |number| RAM.wait().part(number * PAGE..(number + 1) * PAGE);
    let data = page(2 * cores::current());
    let code = page(2 * cores::current() + 1);
    ROUNDS.add(stress::repeat(|round| {
        // Out to a device, and then in from one.
        for (from, to, flip) in [
            (data, data.uncached(), 0),
            (data.uncached(), data, u64::MAX),
        ] {
            let pattern = |word| (round << 16 | word as u64) ^ flip;
            let differing = || {
                to.words()
                    .filter(|&word| to.read(word) != pattern(word))
                    .count() as u64
            };
            // A read leaves the old words in the cache, if it goes through that.
            differing();
            from.words()
                .for_each(|word| from.write(word, pattern(word)));
            STALE.add(differing());
            data.flush();
            WRONG_DATA.add(differing());
        }
        WRONG_CODE.add((code.compile_and_call(round as u16) != round as u16).into());
    }));
}
