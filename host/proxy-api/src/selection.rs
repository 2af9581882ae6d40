//! Which devices a request is about. The commands, the API and the page all choose them so.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::{State, one_line};

/// The longest key or value of a label.
const MAX_LABEL: usize = 64;

/// The devices that meet every condition. With none, that is all of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// The devices
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    /// Only the devices of this group
    #[arg(long, value_name = "NAME")]
    pub group: Option<String>,
    /// Only those with this label
    #[arg(long = "label", value_name = "KEY=VALUE")]
    pub labels: Vec<String>,
    /// Only those in this state
    #[arg(long)]
    pub state: Option<State>,
    /// Only those with this text in their name, group, labels or cause
    #[arg(long, value_name = "TEXT")]
    pub search: Option<String>,
}

impl Selection {
    /// Whether it has a condition other than names.
    pub fn has_filter(&self) -> bool {
        self.group.is_some()
            || !self.labels.is_empty()
            || self.state.is_some()
            || self.search.is_some()
    }

    /// The name, if that is all that it has.
    pub fn sole_name(&self) -> Option<&str> {
        match &self.names[..] {
            [name] if !self.has_filter() => Some(name),
            _ => None,
        }
    }

    /// As the pairs of a query.
    pub fn pairs(&self) -> Vec<(&'static str, String)> {
        let mut pairs = Vec::from_iter(self.names.iter().map(|name| ("name", name.clone())));
        pairs.extend(self.group.clone().map(|group| ("group", group)));
        pairs.extend(self.labels.iter().map(|label| ("label", label.clone())));
        pairs.extend(self.state.map(|state| ("state", state.to_string())));
        pairs.extend(self.search.clone().map(|text| ("search", text)));
        pairs
    }

    /// Takes one such pair.
    pub fn add(&mut self, key: &str, value: &str) -> Result<()> {
        let value = value.to_owned();
        match key {
            "name" => self.names.push(value),
            "group" => self.group = Some(value),
            "label" => self.labels.push(value),
            "state" => {
                let state = State::ALL
                    .into_iter()
                    .find(|state| state.to_string() == value);
                self.state = Some(state.with_context(|| format!("there is no state {value:?}"))?);
            }
            "search" => self.search = Some(value),
            _ => bail!("the query takes no {key:?}"),
        }
        Ok(())
    }
}

/// Splits `KEY=VALUE`.
pub fn parse_label(text: &str) -> Result<(String, String)> {
    let (key, value) = text
        .split_once('=')
        .with_context(|| format!("write a label like site=leeds, not {text:?}"))?;
    let [key, value] = [key, value].map(str::trim);
    check_label(key, value).map(|()| (key.to_owned(), value.to_owned()))
}

/// A key is also that of a Prometheus label.
pub fn check_label(key: &str, value: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    ensure!(
        (1..=MAX_LABEL).contains(&key.len()) && key.chars().all(is_plain),
        "the key of a label has up to {MAX_LABEL} small letters, digits and `_`, unlike {key:?}"
    );
    ensure!(
        (1..=MAX_LABEL).contains(&value.chars().count()) && one_line(value.trim()) == value,
        "the label `{key}` needs a value of up to {MAX_LABEL} characters, on one line and with no space around it"
    );
    Ok(())
}

/// What became of an order to several devices.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The devices that it has changed.
    pub done: Vec<String>,
    /// How many were chosen by a condition, and had nothing for it to do.
    pub skipped: usize,
    /// Those that refused it.
    pub refused: Vec<Refusal>,
}

/// One device that an order has not changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    /// The device.
    pub name: String,
    /// Why not.
    pub error: String,
}
