//! A sample RTOS, which holds a simulated motor at its set speed.
//!
//! Three tasks pre-empt one another and share nothing but messages:
//!
//! ```text
//! tick -> control --samples--> supervise --samples--> record
//!            ^-----set speeds------'
//! ```
//!
//! The first two touch only the program's own sections, which a system file pins. The last keeps a
//! history in the rest of RAM, and so is the only one that waits for pages.
//!
//! It prints nothing unless its command line has `report`. With `busy`, `record` never rests.

#![no_std]
#![no_main]

mod history;
mod kernel;

use core::time::Duration;

use bartizan_guest::{machine, println, timer};
use embassy_executor::task;
use embassy_sync::blocking_mutex::raw::CriticalSectionRawMutex;
use embassy_sync::channel::Channel;

use crate::history::History;
use crate::kernel::{Priority, spawner};

const PERIOD: Duration = Duration::from_millis(10);
/// The speeds that are asked for in turn, in thousandths of a revolution a minute.
const PROGRAMME: [i64; 3] = [1_500_000, 3_000_000, 600_000];
/// How many periods each lasts, which is also how often there is a report.
const STEP: u64 = 100;

/// What one period of the control loop saw and did.
#[derive(Clone, Copy, Default)]
struct Sample {
    /// How many periods the loop has run in.
    periods: u64,
    /// How many times it did not finish within its period, or did not run at all.
    missed: u64,
    /// The most counts from a tick until the loop had finished.
    worst_response: u64,
    speed: i64,
    drive: i64,
}

type Queue<T> = Channel<CriticalSectionRawMutex, T, 32>;
static SET_SPEEDS: Queue<i64> = Channel::new();
static SAMPLES: Queue<Sample> = Channel::new();
static RECORDS: Queue<Sample> = Channel::new();

bartizan_guest::entry!(main);

fn main() {
    let has = |word| machine().arguments.split(' ').any(|given| given == word);
    #[allow(unsafe_code)]
    // SAFETY: nothing else here uses spare RAM.
    let history = unsafe { History::take() };
    kernel::run(PERIOD, || {
        let once = "each task starts once";
        spawner(Priority::Urgent).spawn(control().expect(once));
        spawner(Priority::Normal).spawn(supervise().expect(once));
        let record = record(history, has("report"), has("busy"));
        spawner(Priority::Background).spawn(record.expect(once));
    })
}

/// A proportional-integral controller, and a motor that follows its drive with a lag.
#[task]
async fn control() {
    let period = timer::counts(PERIOD);
    let mut sample = Sample::default();
    let mut set_speed = 0;
    let mut integral = 0;
    let mut last_due = None;
    loop {
        let due = kernel::tick().await;
        set_speed = SET_SPEEDS.try_receive().unwrap_or(set_speed);
        let error = set_speed - sample.speed;
        integral += error;
        sample.drive = 2 * error + integral / 4;
        sample.speed += (sample.drive - sample.speed) / 8;

        let response = kernel::now() - due;
        let skipped = (last_due.replace(due)).map_or(0, |last| (due - last) / period - 1);
        sample.periods += 1;
        sample.missed += skipped + u64::from(response >= period);
        sample.worst_response = sample.worst_response.max(response);
        // The loop waits for no one: a sample that finds no room is lost.
        let _ = SAMPLES.try_send(sample);
    }
}

/// Steps through the programme, and passes samples on.
#[task]
async fn supervise() {
    let mut current = None;
    loop {
        let sample = SAMPLES.receive().await;
        let step = (sample.periods / STEP) as usize % PROGRAMME.len();
        if current.replace(step) != Some(step) {
            SET_SPEEDS.send(PROGRAMME[step]).await;
        }
        let _ = RECORDS.try_send(sample);
    }
}

/// Adds to the history and audits it.
#[task]
async fn record(mut history: History, reports: bool, is_busy: bool) {
    let mut steps = 0;
    loop {
        let sample = RECORDS.receive().await;
        history.record(&sample);
        if sample.periods % 8 == 0 {
            history.audit();
        }
        if reports && sample.periods / STEP > steps {
            steps = sample.periods / STEP;
            report(&sample);
        }
        while is_busy && RECORDS.is_empty() {
            history.audit();
        }
    }
}

fn report(sample: &Sample) {
    let periods = sample.periods;
    let missed = sample.missed;
    let rpm = (sample.speed + 500) / 1000;
    let worst = sample.worst_response * 1000 / timer::counts(Duration::from_millis(1));
    println!("periods {periods}, missed {missed}, worst response {worst} us, speed {rpm} rpm");
}
