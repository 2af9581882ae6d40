//! The device's description of itself: its versions, its domains and its last console lines.
//!
//! It is for operators to read, and has no bearing on the gate. The first one of each quarantine is
//! stored, since the device may be switched off before anybody looks.

use std::mem;

use bartizan_abi::management::{ManagementRequest, ManagementResponse};
use bartizan_proxy_api::Overview;

use crate::device::{Device, decode};

#[derive(Debug, thiserror::Error)]
#[error("the response to a request for an overview is no overview")]
pub struct NotAnOverview;

#[derive(Default)]
pub struct Overviews {
    is_wanted: bool,
    pub latest: Option<Box<Overview>>,
}

impl Overviews {
    pub fn next_request(&mut self) -> Option<ManagementRequest> {
        mem::take(&mut self.is_wanted).then_some(ManagementRequest::Describe)
    }
}

impl Device {
    /// Has an overview asked for, once nothing is more urgent.
    pub fn want_overview(&mut self) {
        self.protocols.overviews.is_wanted = true;
        self.wake_links();
    }

    pub(super) fn take_overview(
        &mut self,
        response: ManagementResponse<'_>,
    ) -> Result<(), NotAnOverview> {
        let overview = match response {
            ManagementResponse::Overview(overview) => Box::new(decode::overview(overview)),
            ManagementResponse::Denied(_) => return Ok(()),
            _ => return Err(NotAnOverview),
        };
        let stored = self.persistent.overview.as_ref().map(|stored| stored.time);
        let quarantine = self.persistent.quarantine.as_ref();
        if quarantine.is_some_and(|quarantine| stored < Some(quarantine.since)) {
            self.persistent_mut().overview = Some(overview.clone());
        }
        self.protocols.overviews.latest = Some(overview);
        Ok(())
    }
}
