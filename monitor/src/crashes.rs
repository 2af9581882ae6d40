//! Keeps the news of boots that crashed, until there is a proxy to tell.
//!
//! Only Linux can reach the proxy, so the news has to wait for a boot that gets that far. The
//! monitor outlives them all.
//!
//! The console is hostile, so a crash is only ever news for the operator. It never changes the verdict.

use bartizan_abi::crash::{self, Crashes};
use bartizan_abi::detail::Detail;

use crate::platform::{CONSOLE, Platform};

/// How far a boot had come when it ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// It had not asked for its baseline.
    Starting,
    Running,
    /// It had announced its shutdown.
    ShuttingDown,
}

#[derive(Default)]
pub struct CrashLog {
    /// How many bytes the watched domain had written to its console when its last boot ended.
    written: u64,
    unsent: Option<Crashes>,
    last_cause: Option<Detail>,
}

impl CrashLog {
    /// Looks for a crash in the console output of a boot that has just ended. `boot` counts from 1.
    #[inline(never)]
    pub fn boot_ended(&mut self, boot: u64, progress: Progress, platform: &mut impl Platform) {
        let said = self.crash_on_console(platform);
        let cause = match (progress, said) {
            (Progress::ShuttingDown, _) | (Progress::Running, None) => return,
            (_, Some(cause)) => cause,
            (Progress::Starting, None) => Detail::new("it ended before it asked for a reference"),
        };
        platform.log(format_args!("boot {boot} failed: {cause}"));
        let count = self.unsent.map_or(0, |old| old.count).saturating_add(1);
        self.unsent = Some(Crashes { count, cause });
        self.last_cause = Some(cause);
    }

    /// The hypervisor keeps the console across boots, so an earlier one's panic may still be there.
    fn crash_on_console(&mut self, platform: &mut impl Platform) -> Option<Detail> {
        let console = &mut [0; CONSOLE];
        let (length, written) = platform.read_console(console)?;
        let fresh = written.saturating_sub(core::mem::replace(&mut self.written, written));
        crash::last_cause(&console[length.saturating_sub(fresh as usize)..length])
    }

    /// What the last boot that crashed said.
    pub fn last_cause(&self) -> Option<Detail> {
        self.last_cause
    }

    /// The crashes that the proxy has not been sent.
    pub fn take_news(&mut self) -> Option<Crashes> {
        self.unsent.take()
    }
}
