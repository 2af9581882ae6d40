//! Gives the devices of each group their turns at a release: a few first, then the rest, and none once
//! too many have fallen back.
//!
//! A rollout has no state of its own. It is counted afresh from its devices, whose states are stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bartizan_proxy_api::{self as api, Event, Kind, UpdateStage};

use super::{Fleet, Member};
use crate::base::lock;
use crate::config::Rollout;

const PERIOD: Duration = Duration::from_millis(500);

/// The devices of one group that are to run one version.
struct Group {
    tally: api::Rollout,
    limits: Rollout,
    receiving: usize,
    trying: usize,
    /// Those that could go on to their next stage, with whether an operator has ordered that.
    ready: Vec<(Arc<Member>, bool)>,
    staged: Vec<(Arc<Member>, bool)>,
}

impl Group {
    fn add(
        &mut self,
        member: &Arc<Member>,
        stage: UpdateStage,
        (is_ready, is_ordered): (bool, bool),
    ) {
        let tally = &mut self.tally;
        tally.devices += 1;
        match stage {
            UpdateStage::Updated => tally.updated += 1,
            UpdateStage::Refused => tally.refused += 1,
            UpdateStage::Receiving => self.receiving += 1,
            UpdateStage::Trying => self.trying += 1,
            UpdateStage::Staged => self.staged.push((member.clone(), is_ordered)),
            UpdateStage::Waiting if is_ready => self.ready.push((member.clone(), is_ordered)),
            UpdateStage::Waiting
            | UpdateStage::Held
            | UpdateStage::Stalled
            | UpdateStage::FellBack => {}
        }
        tally.under_way = self.receiving + self.staged.len() + self.trying;
        tally.stopped = tally.fell_back >= self.limits.stop_after;
    }

    /// How many devices may be under way at once.
    fn limit(&self) -> usize {
        match self.limits.first.checked_sub(self.tally.updated) {
            _ if self.tally.stopped => 0,
            Some(unproven @ 1..) => unproven.min(self.limits.at_once),
            _ => self.limits.at_once,
        }
    }
}

/// The first `count` of `candidates`, and any that are ordered.
fn chosen(candidates: &[(Arc<Member>, bool)], mut count: usize) -> impl Iterator<Item = &Member> {
    let has_turn = move |(_, is_ordered): &&(_, bool)| {
        *is_ordered || count.checked_sub(1).inspect(|&left| count = left).is_some()
    };
    candidates
        .iter()
        .filter(has_turn)
        .map(|(member, _)| &**member)
}

impl Fleet {
    /// Where each rollout stood a moment ago.
    pub fn rollouts(&self) -> Vec<api::Rollout> {
        lock(&self.rollouts).clone()
    }

    /// The version that each device with a bundle last ran, by its name.
    pub fn running_releases(&self) -> HashMap<String, u64> {
        let running = |member: &Arc<Member>| {
            (
                member.name.clone(),
                member.look(|device, _| device.persistent().update.running),
            )
        };
        self.roster().with_bundles.iter().map(running).collect()
    }

    /// Takes the rollouts forward, for as long as the proxy runs.
    pub async fn roll_out(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            let groups = self.groups();
            for group in &groups {
                let limit = group.limit();
                for member in chosen(&group.staged, limit.saturating_sub(group.trying)) {
                    self.with(member, |device, _| device.allow_trial());
                }
                for member in chosen(&group.ready, limit.saturating_sub(group.tally.under_way)) {
                    self.with(member, |device, now| device.begin_update(now));
                }
            }
            let tallies = Vec::from_iter(groups.into_iter().map(|group| group.tally));
            let before = std::mem::replace(&mut *lock(&self.rollouts), tallies.clone());
            for tally in tallies.iter().filter(|tally| tally.stopped) {
                let is_same =
                    |old: &api::Rollout| (&old.group, old.version) == (&tally.group, tally.version);
                if !before.iter().any(|old| old.stopped && is_same(old)) {
                    self.journal
                        .write(None, vec![Event::new(None, Kind::Update, tally)]);
                }
            }
        }
    }

    fn groups(&self) -> Vec<Group> {
        let mut groups = BTreeMap::new();
        for member in &self.roster().with_bundles {
            member.look(|device, now| {
                let settings = &device.settings;
                let version = settings.target()?.signed.version;
                let group = groups
                    .entry((settings.group.clone(), version))
                    .or_insert_with(|| Group {
                        tally: api::Rollout {
                            group: settings.group.as_deref().map(str::to_owned),
                            version,
                            ..api::Rollout::default()
                        },
                        limits: settings.rollout,
                        receiving: 0,
                        trying: 0,
                        ready: Vec::new(),
                        staged: Vec::new(),
                    });
                group.tally.fell_back += usize::from(device.has_fallen_back());
                group.add(member, device.update_stage(now)?, device.readiness());
                Some(())
            });
        }
        groups.into_values().collect()
    }
}
