//! The fleet's page: the devices that match a search, the worst first, a page at a time.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use bartizan_proxy_api::{Selection, State, Summary, query};
use maud::{Markup, html};

use super::{age, alarm, badge, release, time};
use crate::admin::survey::{Filter, Survey};

const ROWS: usize = 50;

/// What the visitor has asked for.
pub struct View {
    selection: Selection,
    /// All of that but the state, so that each state's count is of the same devices.
    filter: Filter,
    /// From 1.
    page: usize,
}

impl View {
    pub fn of(pairs: form_urlencoded::Parse<'_>) -> Result<Self> {
        let mut selection = Selection::default();
        let mut page = 1;
        // A form sends its empty fields too.
        for (key, value) in pairs.filter(|(_, value)| !value.trim().is_empty()) {
            match &*key {
                "page" => page = value.parse().ok().context("`page` takes a number")?,
                _ => selection.add(&key, &value)?,
            }
        }
        let filter = Filter::new(Selection {
            state: None,
            ..selection.clone()
        })?;
        Ok(Self {
            selection,
            filter,
            page,
        })
    }

    fn link(&self, state: Option<State>, page: usize) -> String {
        let mut pairs = Selection {
            state,
            ..self.selection.clone()
        }
        .pairs();
        pairs.extend((page > 1).then(|| ("page", page.to_string())));
        format!("/?{}", query(&pairs))
            .trim_end_matches('?')
            .to_owned()
    }

    pub fn render(&self, survey: &Survey) -> Markup {
        let wanted = self.selection.state;
        let mut counts = BTreeMap::from(State::ALL.map(|state| (state, 0)));
        let mut groups = BTreeSet::new();
        let mut found = Vec::new();
        for entry in survey.entries() {
            entry.tags(|group, _| groups.extend(group.filter(|it| !groups.contains(*it)).cloned()));
            if self.filter.admits(entry) {
                let state = entry.state();
                *counts.entry(state).or_default() += 1;
                if wanted.is_none_or(|wanted| wanted == state) {
                    found.push(((!survey.is_unguarded(entry), state), entry));
                }
            }
        }
        // Those that are as bad stay in the order of their names.
        found.sort_by_key(|(rank, _)| *rank);
        let pages = found.len().div_ceil(ROWS).max(1);
        let page = self.page.clamp(1, pages);
        let first = (page - 1) * ROWS;
        let shown = &found[first..found.len().min(first + ROWS)];
        let tile = |state: Option<State>, count: usize| {
            let name = state.map_or("all".into(), |state| state.to_string());
            let current = (state == wanted).then_some("true");
            html! {
                a id={ "tile-" (name) } class={ "tile " (name) } href=(self.link(state, 1)) aria-current=[current] {
                    b { (count) } " " (name)
                }
            }
        };
        // Each stays a link at its end of the list, so that it keeps the focus.
        let turn = |id: &str, text: &str, to: usize| {
            let disabled = (to == page).then_some("true");
            html! { a id=(id) href=(self.link(wanted, to)) aria-disabled=[disabled] { (text) } }
        };
        html! {
            h1 #title .unseen tabindex="-1" { "Fleet" }
            div #alarms {
                (alarm(survey.whole.storage_error.as_deref()))
                @for warning in survey.whole.warnings() { p.alarm { (warning) } }
                @for rollout in &survey.whole.rollouts { p.alarm[rollout.stopped] { (rollout) } }
            }
            nav #states .tiles aria-label="States" {
                (tile(None, counts.values().sum()))
                @for state in State::ALL { (tile(Some(state), counts[&state])) }
            }
            form #filter role="search" action="/" {
                label { "Search" input #search type="search" name="search" value=[&self.selection.search]
                    placeholder="Name, label or cause" autocapitalize="none" spellcheck="false"; }
                label { "Group" select #group name="group" {
                    option value="" { "Any" }
                    @for group in &groups {
                        option selected[self.selection.group.as_deref() == Some(group)] { (group) }
                    }
                } }
                @for (key, value) in self.selection.pairs().iter().filter(|(key, _)| !["search", "group"].contains(key)) {
                    input type="hidden" name=(key) value=(value);
                }
            }
            nav #pages aria-label="Pages" {
                span #count {
                    @if found.is_empty() { "No device matches" }
                    @else { (first + 1) " to " (first + shown.len()) " of " (found.len()) }
                    @for label in &self.selection.labels { ", with " (label) }
                }
                (turn("first", "First", 1))
                (turn("previous", "Previous", 1.max(page - 1)))
                (turn("next", "Next", pages.min(page + 1)))
                (turn("last", "Last", pages))
            }
            table #devices .cards {
                thead { tr {
                    @for heading in ["Device", "State", "Since", "Gate", "Heartbeat", "Release", "Cause", "Checks omitted"] {
                        th scope="col" { (heading) }
                    }
                } }
                tbody { @for (_, entry) in shown { (row(&survey.summary(*entry))) } }
            }
        }
    }
}

fn row(device: &Summary) -> Markup {
    html! {
        tr id={ "device-" (device.name) } {
            td.name { a href={ "/devices/" (device.name) } { (device.name) } }
            td.state { (badge(device.state)) }
            td.since data-label="Since" { (time(device.since)) }
            td data-label="Gate" { (device.gate()) }
            td.age data-label="Heard" { (age(device.heartbeat_age_ms)) }
            td data-label="Release" { (release(device)) @if let Some(update) = &device.update { "; " (update) } }
            td.cause { div { (device.causes()) } }
            td.omitted data-label="Omits" { div { (device.omitted_list()) } }
        }
    }
}
