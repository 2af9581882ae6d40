//! Reads `[measurement]`.

use bartizan_abi::image::PAGE;
use bartizan_attestation::AllowList;

use super::document::{Document, Entry};
use crate::error::{Result, error};
use crate::model::{Domain, Measurement, Role, base_index, monitors};
use crate::source::Source;
use crate::units::{MIB, Size};

pub(super) const KEYS: &[&str] = &["list", "allow", "judge", "enforce", "programs"];
const DEFAULT_LIST: u64 = MIB;
const MAX_LIST: u64 = 256 * MIB;

/// What the system measures. That is nothing only if it has neither the table nor a monitor.
pub(crate) fn measurement(
    document: &Document<'_>,
    domains: &[Domain],
) -> Result<Option<Measurement>> {
    let source = document.source;
    let top = document.top();
    let Some(table) = top.optional("measurement", |entry| entry.table("[measurement]"))? else {
        let is_watched = domains.iter().any(|domain| domain.role == Role::Monitor);
        return Ok(is_watched.then_some(Measurement {
            list: DEFAULT_LIST,
            allowed: None,
            enforces: false,
            programs: None,
        }));
    };
    table.allow(KEYS)?;

    let list = table.optional("list", |entry| match entry.size()? {
        size @ PAGE..=MAX_LIST => Ok(size.next_multiple_of(PAGE)),
        size => Err(error!("a list cannot have {}", Size(size)).help(format!(
            "use from {} to {}",
            Size(PAGE),
            Size(MAX_LIST)
        ))),
    })?;
    let judges = table.optional("judge", |entry| entry.boolean())?;
    let judges = judges.unwrap_or(true);
    let unjudged = |key| {
        error!("`{key}` has no effect where nothing is judged").help("take out judge = false")
    };
    let allowed = table.optional("allow", |entry| match judges {
        true => allow_lists(entry, source),
        false => Err(unjudged("allow")),
    })?;
    let allowed = judges.then(|| allowed.unwrap_or_default());
    let enforces = table.optional("enforce", |entry| match entry.boolean()? {
        true if !judges => Err(unjudged("enforce")),
        enforces => Ok(enforces),
    })?;
    let base = base_index(domains);
    let programs = table.optional("programs", |entry: &Entry<'_>| {
        match (entry.boolean()?, base) {
            (true, None) => Err(error!(
                "only the base's programs are measured, and there is no base"
            )),
            (wanted, _) => Ok(wanted),
        }
    })?;
    let programs = base.filter(|_| programs.unwrap_or(true));
    let watched = Vec::from_iter(monitors(domains).map(|(_, monitor)| monitor.watch));
    if programs.is_some_and(|base| !watched.is_empty() && !watched.contains(&base)) {
        let place = top
            .get("measurement")
            .map_or(0..0, |entry| entry.key_place.clone());
        return Err(error!(
            "no monitor watches the base, so the loss of its measurer would go unseen"
        )
        .at(&place)
        .help("add one, or write programs = false"));
    }
    Ok(Some(Measurement {
        list: list.unwrap_or(DEFAULT_LIST),
        allowed,
        enforces: enforces.unwrap_or(false),
        programs,
    }))
}

/// The union of the allow-lists that `entry` names.
fn allow_lists(entry: &Entry<'_>, source: &Source) -> Result<AllowList> {
    let mut all = AllowList::default();
    for item in entry.items() {
        let path = source.input(item.text()?);
        let unusable = |cause| error!("cannot use {}: {cause}", path.display()).at(&item.place);
        all.merge(AllowList::load(&path).map_err(unusable)?);
    }
    Ok(all)
}
