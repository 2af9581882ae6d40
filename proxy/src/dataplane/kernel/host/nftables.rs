//! The guard on a port's name, for the time before its interface has the tc filters.
//!
//! An interface that is plugged in or made anew has no filters, and the proxy may not be running.
//! These tables drop its frames by name until the proxy lists its index as filtered. They let
//! nothing through that the filters drop, so flushing them opens no port that exists.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use bartizan_keys::name::check_name;
use serde_json::Value;

use super::tool;

/// Linux's `IFNAMSIZ`, less the final zero. Only an alternative name is longer.
const MAX_INTERFACE: usize = 15;
/// Bridged frames, and the host's own.
const FAMILIES: [&str; 2] = ["bridge", "inet"];
/// The priority of every chain: before any other table's, which could not undo a drop anyway.
const PRIORITY: i32 = -400;
/// How many rules the script has.
const RULES: usize = 6;

/// What the tables are to hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    pub guarded: BTreeSet<String>,
    pub filtered: BTreeSet<u32>,
}

impl Contents {
    /// The names that nftables can match, and that are safe in a script.
    fn names(&self) -> impl Iterator<Item = &String> {
        let is_plain = |name: &&String| check_name(name, MAX_INTERFACE).is_ok();
        self.guarded.iter().filter(is_plain)
    }
}

/// What the tables do hold, in a form that stays equal until somebody changes them.
#[derive(PartialEq)]
pub struct Listing(Vec<Value>);

impl Listing {
    fn sets(&self, name: &str) -> impl Iterator<Item = &Value> {
        let sets = self.0.iter().map(|object| &object["set"]);
        sets.filter(move |set| set["name"] == name)
            .map(|set| &set["elem"])
    }

    pub fn guarded(&self) -> impl Iterator<Item = &str> {
        let elements = self.sets("guarded").filter_map(Value::as_array);
        elements.flatten().filter_map(Value::as_str)
    }

    /// The family of a table that has the proxy's name, and that no proxy made.
    ///
    /// Every proxy's table has the set `guarded`. One that has been stripped of it still has
    /// nothing but what a proxy put there.
    fn foreign_family(&self) -> Option<&'static str> {
        FAMILIES.into_iter().find(|&family| {
            let all = |kind: &'static str| {
                let objects = self.0.iter().map(move |object| &object[kind]);
                objects.filter(move |object| object["family"] == family)
            };
            let is_marked = all("set").any(|set| set["name"] == "guarded");
            let has_others = all("chain").any(|chain| chain["prio"] != PRIORITY)
                || all("set")
                    .chain(all("map"))
                    .any(|set| set["name"] != "filtered");
            has_others && !is_marked
        })
    }

    /// Whether it has as many rules and elements as `contents` asks for.
    fn is_whole(&self, contents: &Contents) -> bool {
        let names = contents.names().count();
        let rules = self.0.iter().filter(|object| object.get("rule").is_some());
        names == 0
            || rules.count() == RULES
                && self.guarded().count() == FAMILIES.len() * names
                && self
                    .sets("filtered")
                    .all(|count| *count == contents.filtered.len())
    }
}

fn script(table: &str, contents: &Contents) -> String {
    let guarded = elements(contents.names().map(|name| format!("\"{name}\"")));
    let filtered = elements(contents.filtered.iter().map(u32::to_string));
    // Every bridged frame meets these sets. With a size, the kernel picks a faster kind of hash table.
    let names = contents.guarded.len().max(1);
    let indices = contents.filtered.len().max(1);
    let sets = format!(
        "set guarded {{ type ifname; size {names}; {guarded} }}
         set filtered {{ type iface_index; size {indices}; {filtered} }}"
    );
    // Each rule starts with the test that more often ends it. The bridge's hooks mostly see filtered
    // ports, and the host's see other interfaces: the bridge itself, under `br_netfilter`.
    let from_port = "iif != @filtered iifname @guarded drop";
    let to_port = "oif != @filtered oifname @guarded drop";
    let from = "iifname @guarded iif != @filtered drop";
    let to = "oifname @guarded oif != @filtered drop";
    if guarded.is_empty() {
        let removal =
            |family| format!("add table {family} {table}\ndelete table {family} {table}\n");
        return String::from_iter(FAMILIES.map(removal));
    }
    // One script is one transaction. Adding a table first lets it be deleted if it was not there.
    format!(
        "add table bridge {table}
         delete table bridge {table}
         table bridge {table} {{
             {sets}
             chain prerouting {{ type filter hook prerouting priority {PRIORITY}; {from_port}; }}
             chain postrouting {{ type filter hook postrouting priority {PRIORITY}; {to_port}; }}
         }}
         add table inet {table}
         delete table inet {table}
         table inet {table} {{
             {sets}
             chain input {{ type filter hook input priority {PRIORITY}; {from}; }}
             chain forward {{ type filter hook forward priority {PRIORITY}; {from}; {to}; }}
             chain output {{ type filter hook output priority {PRIORITY}; {to}; }}
         }}\n"
    )
}

/// The grammar has no empty list.
fn elements(all: impl Iterator<Item = String>) -> String {
    match Vec::from_iter(all).join(", ") {
        list if list.is_empty() => list,
        list => format!("elements = {{ {list} }};"),
    }
}

/// Replaces the tables that were `found` in one step, and returns what to compare them with later.
pub fn install(table: &str, contents: &Contents, found: &Listing) -> Result<Listing> {
    if let Some(family) = found.foreign_family() {
        bail!("the nftables table `{family} {table}` is not a proxy's; give `table` another name");
    }
    nft(&["-f", "-"], &script(table, contents))?;
    let listing = list(table)?;
    ensure!(
        listing.is_whole(contents),
        "the rules were changed as soon as they were in place"
    );
    Ok(listing)
}

pub fn list(table: &str) -> Result<Listing> {
    let objects = |words: &[&str]| -> Result<Vec<Value>> {
        let mut answer: Value =
            serde_json::from_slice(&nft(&[&["--json", "list"], words].concat(), "")?)?;
        Ok(serde_json::from_value(answer["nftables"].take())?)
    };
    let tables = objects(&["tables"])?;
    let exists = |family: &&str| {
        tables
            .iter()
            .any(|it| it["table"]["family"] == *family && it["table"]["name"] == table)
    };
    let mut all = Vec::new();
    for family in FAMILIES.into_iter().filter(exists) {
        all.extend(objects(&["table", family, table])?);
    }
    for fields in all
        .iter_mut()
        .filter_map(Value::as_object_mut)
        .flat_map(|it| it.values_mut())
    {
        // Handles change with each installation, and an index is shown as its name of the moment.
        fields["handle"] = Value::Null;
        if fields["name"] == "filtered" {
            fields["elem"] = fields["elem"].as_array().map_or(0, Vec::len).into();
        }
    }
    Ok(Listing(all))
}

fn nft(arguments: &[&str], input: &str) -> Result<Vec<u8>> {
    tool::run("nft", "nftables", arguments, input)
}
