//! `opens PID SIZE...` prints the median nanoseconds to open a script of each size, and to run a
//! program. `moved` is what process `PID` reads and writes for each open of the largest, unchanged.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

const ROUNDS: usize = 21;

fn median(mut work: impl FnMut(usize) -> io::Result<()>) -> io::Result<u128> {
    let time = |round| {
        let start = Instant::now();
        work(round).map(|()| start.elapsed().as_nanos())
    };
    let mut times = (0..ROUNDS).map(time).collect::<io::Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok(times[ROUNDS / 2])
}

/// The bytes that a process has read and written.
fn moved(process: &str) -> io::Result<Vec<usize>> {
    let counters = fs::read_to_string(format!("/proc/{process}/io"))?;
    Ok(counters
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .take(2)
        .collect())
}

fn main() -> io::Result<()> {
    let arguments = Vec::from_iter(env::args());
    let open = |name: String| File::open(format!("/tmp/{name}")).map(drop);
    // Linux goes on with its boot in the background for a while.
    thread::sleep(Duration::from_secs(30));
    for size in arguments[2..]
        .iter()
        .map(|size| size.parse().expect("a size"))
    {
        for (kind, round) in ["same", "own"]
            .into_iter()
            .flat_map(|kind| (0..ROUNDS).map(move |round| (kind, round)))
        {
            // Only one script has two bytes, so those that must differ have a third.
            let mut text = Vec::from(*b"#!");
            text.extend((kind == "own").then_some(round as u8 + 1));
            text.resize(text.len().max(size), 0);
            fs::write(format!("/tmp/{size}-{kind}-{round}"), text)?;
        }
        thread::sleep(Duration::from_millis(100));
        println!(
            "extended/{size} {}",
            median(|round| open(format!("{size}-own-{round}")))?
        );
        println!(
            "new/{size} {}",
            median(|round| open(format!("{size}-same-{round}")))?
        );
        let before = moved(&arguments[1])?;
        let cached = median(|_| open(format!("{size}-own-0")))?;
        let after = moved(&arguments[1])?;
        println!("cached/{size} {cached}");
        if Some(&size.to_string()) == arguments.last() {
            let [read, written] =
                [0, 1].map(|index| (after[index] - before[index]).div_ceil(ROUNDS));
            println!("moved {read} {written}");
        }
    }
    println!(
        "exec {}",
        median(|_| Command::new("/bin/true").status().map(drop))?
    );
    Ok(())
}
