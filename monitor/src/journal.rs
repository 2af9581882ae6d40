//! Writes findings and notices to the console, within limits that keep the watched domain from
//! filling it.
//!
//! The limits apply only to the log. The verdict is latched elsewhere, whether or not a line is written.

use bartizan_abi::detail::Detail;
use bartizan_abi::wire::Finding;
use heapless::{Deque, Vec};

use crate::Platform;

/// The most places that findings from one source are logged for.
const PLACES: usize = 16;
/// The most notices that one job gives, and that wait for the proxy.
const NOTICES: usize = 16;

#[derive(Default)]
pub struct Journal {
    /// One bit for each source that has had a line.
    sources: u64,
    logged: Vec<Finding, 128>,
    unsent: Deque<Detail, NOTICES>,
    notices_in_job: usize,
}

impl Journal {
    /// Logs the first finding from each source, and some more that come with a detail and name
    /// another address.
    pub fn finding(&mut self, finding: Finding, detail: Detail, platform: &mut impl Platform) {
        let source = 1 << finding.source.0.min(63);
        let alike = self.logged.iter().filter(|it| it.source == finding.source);
        let is_new_place = detail != Detail::NONE
            && alike.count() < PLACES
            && !self.logged.contains(&finding)
            && self.logged.push(finding).is_ok();
        if is_new_place || self.sources & source == 0 {
            self.sources |= source;
            platform.log(format_args!("finding: {finding}{}", detail.aside()));
        }
    }

    pub fn job_began(&mut self) {
        self.notices_in_job = 0;
    }

    /// Logs a notice, and keeps it for the proxy in place of the oldest if need be.
    pub fn notice(&mut self, mut detail: Detail, platform: &mut impl Platform) {
        self.notices_in_job = self.notices_in_job.saturating_add(1);
        match self.notices_in_job {
            ..NOTICES => {}
            NOTICES => detail = Detail::new("this check's further notices are left out"),
            _ => return,
        }
        platform.log(format_args!("notice: {detail}"));
        if self.unsent.is_full() {
            self.unsent.pop_front();
        }
        _ = self.unsent.push_back(detail);
    }

    pub fn take_notice(&mut self) -> Option<Detail> {
        self.unsent.pop_front()
    }
}
