//! Looks at each device when something of its own runs out: it records the end of a lease, and renews a
//! gate that is held open. A gate shuts on time without this.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use tokio::sync::Notify;

use super::{Fleet, Member};
use crate::base::lock;

/// The fleet's alarms. A task and a timer for each device would take ten times the memory.
#[derive(Default)]
pub(super) struct Clock {
    /// By their times, and then by their members' addresses.
    alarms: Mutex<BTreeMap<(Instant, usize), Weak<Member>>>,
    /// Notified when the first comes sooner.
    sooner: Notify,
}

impl Clock {
    pub fn set(&self, time: Instant, member: &Member) {
        let mut alarms = lock(&self.alarms);
        if alarms
            .first_key_value()
            .is_none_or(|(&(first, _), _)| time < first)
        {
            self.sooner.notify_one();
        }
        alarms.insert((time, member.itself.as_ptr().addr()), member.itself.clone());
    }

    /// An alarm that is due, or else when the first will be.
    fn take(&self) -> Result<(Instant, Weak<Member>), Option<Instant>> {
        let mut alarms = lock(&self.alarms);
        let first = alarms.first_entry().ok_or(None)?;
        match *first.key() {
            (time, _) if time <= Instant::now() => Ok((time, first.remove())),
            (time, _) => Err(Some(time)),
        }
    }
}

impl Fleet {
    /// Runs for as long as the proxy does.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            tokio::task::coop::consume_budget().await;
            let sooner = self.clock.sooner.notified();
            match self.clock.take() {
                Ok((time, member)) => {
                    // An alarm that a sooner one has replaced stays until its time.
                    let is_set = |it: &Arc<Member>| {
                        lock(&it.state).alarm.take_if(|it| *it == time).is_some()
                    };
                    if let Some(member) = member.upgrade().filter(is_set) {
                        self.with(&member, |_, _| ());
                    }
                }
                Err(Some(time)) => drop(tokio::time::timeout_at(time.into(), sooner).await),
                Err(None) => sooner.await,
            }
        }
    }
}
