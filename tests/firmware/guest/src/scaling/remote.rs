//! Running a function in another domain, so that a check on many domains reads in order.
//!
//! Every domain runs this same program, so a function is sent as its offset in the image.

#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bartizan_abi::control::{Status, state};
use bartizan_abi::image::MAX_CORES;
use bartizan_client::Channel;
use bartizan_client::control::Error;
use bartizan_guest::channels::{self, End};
use bartizan_guest::gic::{DEFAULT_PRIORITY, Trigger};
use bartizan_guest::{cores, image};

use super::{control, physical, poll_until};
use crate::check::{Failed, Outcome, ensure, same};
use crate::gic::{self, gic};

pub type Job = fn(u64) -> Outcome<u64>;

/// The bytes in which a job is sent.
pub const ORDER: usize = 16;
/// Where in a half's header the tests keep words of their own.
const SPARE: usize = 2048;
/// The answer to a job that failed.
const FAILED: u64 = u64::MAX;

/// One of the spare words of a channel's half.
fn spare(half: usize, word: usize) -> &'static AtomicU64 {
    // SAFETY: it lies in the header, which is mapped and which nothing else uses.
    unsafe { AtomicU64::from_ptr((half + SPARE + 8 * word) as *mut u64) }
}

/// This domain's channel to the base.
pub fn to_base() -> End {
    channels::all().next().expect("there is no channel")
}

/// Where the calling core shows the base how much it has done.
pub fn progress() -> &'static AtomicU64 {
    spare(to_base().halves()[0].start, cores::current())
}

/// Turns from zero when the base wants a job to end.
pub fn release() -> &'static AtomicU64 {
    spare(to_base().halves()[1].start, 0)
}

/// A job that counts, with interrupts masked and no exit, until it is released.
pub fn count(_: u64) -> Outcome<u64> {
    let progress = progress();
    let release = release();
    let mut count = 0;
    while release.load(SeqCst) == 0 {
        count += 1;
        progress.store(count, SeqCst);
    }
    Ok(count)
}

/// Sets the GIC up to wake this core for the doorbell of `end`, and for nothing else.
pub fn listen_to(end: &End) {
    gic::start_afresh();
    gic().set_trigger(end.doorbell(), Trigger::Edge);
    gic::enable(end.doorbell(), DEFAULT_PRIORITY);
}

/// Sleeps between doorbells until `done` holds.
pub fn sleep_until(mut done: impl FnMut() -> bool) {
    while !done() {
        aarch64_cpu::asm::wfi();
        gic().acknowledge().inspect(|&bell| gic().end(bell));
    }
}

/// Runs the base's jobs, for ever.
pub fn serve() {
    serve_between(|end, channel| {
        listen_to(end);
        sleep_until(|| channel.waiting() >= ORDER);
    });
}

/// As [`serve`], with another way to `wait` until the channel holds an [`ORDER`].
pub fn serve_between(wait: fn(&End, &mut Channel)) {
    super::state::inspect_boot();
    let end = to_base();
    let mut channel = end.open();
    loop {
        wait(&end, &mut channel);
        let [offset, argument] = [(); 2].map(|()| receive(&mut channel));
        // SAFETY: the base took the offset from a `Job` in its own copy of this image.
        let job = unsafe { core::mem::transmute::<usize, Job>(image().start + offset as usize) };
        channel.write(&job(argument).unwrap_or(FAILED).to_le_bytes());
    }
}

fn receive(channel: &mut Channel) -> u64 {
    let mut bytes = [0; 8];
    assert_eq!(channel.read(&mut bytes), bytes.len());
    u64::from_le_bytes(bytes)
}

/// Another domain, as the base sees it. Dropping it takes back the cores that it was lent.
pub struct Remote {
    pub index: u32,
    pub channel: Channel,
    halves: [usize; 2],
}

impl Remote {
    /// A domain in whatever state it is in.
    pub fn find(name: &str) -> Self {
        let end = channels::find(name).expect("there is no such channel");
        Self {
            index: control().find(name).expect("there is no such domain"),
            channel: end.open(),
            halves: end.halves().map(|half| half.start),
        }
    }

    /// A sandbox that will boot afresh.
    pub fn fresh(name: &str) -> Self {
        let remote = Self::find(name);
        control().restart(remote.index).expect("it is a sandbox");
        // Until it has left its last core, the old boot could still take a job from the channel.
        let is_idle = || remote.status().ticks == remote.status().ticks;
        assert!(poll_until("it to leave its cores", is_idle).is_ok());
        remote
    }

    /// A sandbox that boots afresh on one of the base's cores.
    #[track_caller]
    pub fn on(name: &str, core: usize) -> Outcome<Self> {
        let remote = Self::fresh(name);
        remote.lend(core).map(|()| remote)
    }

    pub fn status(&self) -> Status {
        control().status(self.index).expect("the base can see it")
    }

    /// Checks its state, and which of the base's cores it has.
    #[track_caller]
    pub fn is(&self, state: u32, cores: &[usize]) -> Outcome {
        let cores = cores.iter().map(|&core| 1 << physical(core)).sum();
        let status = self.status();
        same((status.state, status.cores), (state, cores))
    }

    #[track_caller]
    pub fn becomes(&self, state: u32) -> Outcome {
        poll_until("a change of state", || self.status().state == state)
    }

    #[track_caller]
    pub fn lend(&self, core: usize) -> Outcome {
        same(control().lend(self.index, physical(core)), Ok(()))
    }

    #[track_caller]
    pub fn switch(&self, core: usize) -> Outcome {
        same(control().switch(self.index, physical(core)), Ok(()))
    }

    #[track_caller]
    pub fn reclaim(&self, core: usize) -> Outcome {
        same(control().reclaim(self.index, physical(core)), Ok(()))
    }

    /// Takes back every core that it has.
    pub fn stop(&self) -> Result<(), Error> {
        let cores = self.status().cores;
        let mut lent = (0..MAX_CORES as u32).filter(|core| cores & 1 << core != 0);
        lent.try_for_each(|core| control().reclaim(self.index, core))
    }

    /// Sends a job, which waits in the channel until the domain runs.
    pub fn begin(&mut self, job: Job, argument: u64) {
        spare(self.halves[0], 0).store(0, SeqCst);
        let offset = (job as usize - image().start) as u64;
        let order = [offset, argument].map(u64::to_le_bytes);
        assert_eq!(self.channel.write(order.as_flattened()), ORDER);
    }

    /// Releases the job, and returns its result.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome<u64> {
        spare(self.halves[0], 0).store(1, SeqCst);
        poll_until("a job to end", || self.channel.waiting() >= 8)?;
        let answer = receive(&mut self.channel);
        ensure(answer != FAILED, "the job went well").map(|()| answer)
    }

    #[track_caller]
    pub fn run(&mut self, job: Job, argument: u64) -> Outcome<u64> {
        self.begin(job, argument);
        self.finish()
    }

    /// Runs a job that the hypervisor must end the domain for.
    #[track_caller]
    pub fn faults_in(&mut self, job: Job, argument: u64) -> Result<(), Failed> {
        self.begin(job, argument);
        self.becomes(state::FAULTED)
    }

    /// The [`progress`] of one of its cores.
    pub fn counter(&self, core: usize) -> &'static AtomicU64 {
        spare(self.halves[1], core)
    }

    pub fn progress(&self, core: usize) -> u64 {
        self.counter(core).load(SeqCst)
    }

    /// Waits until one of its cores shows new progress, and returns that.
    #[track_caller]
    pub fn advances(&self, core: usize) -> Outcome<u64> {
        let before = self.progress(core);
        poll_until("progress", || self.progress(core) != before)?;
        Ok(self.progress(core))
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // A domain with cores of its own refuses, as it should.
        let _ = self.stop();
    }
}
