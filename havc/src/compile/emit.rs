//! From resolved rules to the table's words, and the check of `neverallow`.

use std::collections::BTreeMap;

use zerocopy::IntoBytes;

use super::resolve::Resolved;
use super::{Error, Hint, Kind, Place, Result, Rule};
use crate::class::Class;
use crate::table::{self, ClassEntry, Header, MAX_BYTES, Masks, Name, Type, TypeEntry};

/// What each key adds to a table, at least.
const KEY_BYTES: usize = size_of::<u32>() + size_of::<u16>();

fn too_large(place: &Place) -> Error {
    let message = format!("the compiled policy is larger than {} KiB", MAX_BYTES >> 10);
    let help = format!(
        "each source, target and class that a rule covers takes {KEY_BYTES} bytes, and each type {}",
        size_of::<TypeEntry>()
    );
    Error::help(message, place, help)
}

/// Every source and target that a rule covers, some perhaps twice.
fn pairs(rule: &Rule) -> impl Iterator<Item = (Type, Type)> {
    rule.sources.iter().flat_map(move |&source| {
        let targets = rule.targets.iter().copied();
        let targets = targets.chain(rule.to_self.then_some(source));
        targets.map(move |target| (source, target))
    })
}

fn expand(rules: &[Rule]) -> Result<BTreeMap<u32, Masks>> {
    let mut keys = BTreeMap::<u32, Masks>::new();
    for rule in rules {
        let field: fn(&mut Masks) -> &mut u32 = match rule.kind {
            Kind::Allow => |masks| &mut masks.allow,
            Kind::AuditAllow => |masks| &mut masks.audit_allow,
            Kind::DontAudit => |masks| &mut masks.dont_audit,
            Kind::NeverAllow => continue,
        };
        for &(class, mask) in &rule.permissions {
            for (source, target) in pairs(rule) {
                *field(keys.entry(table::key(source, target, class)).or_default()) |= mask;
                if keys.len() * KEY_BYTES > MAX_BYTES {
                    return Err(too_large(&rule.place));
                }
            }
        }
    }
    Ok(keys)
}

pub fn emit(policy: &Resolved) -> Result<Vec<u32>> {
    let name = |text| Name::new(text).expect("the parser checked its length");
    let (keys, values): (Vec<u32>, Vec<Masks>) = expand(&policy.rules)?.into_iter().unzip();
    let mut masks = values.clone();
    masks.sort();
    masks.dedup();
    let choice = |value: &Masks| masks.partition_point(|other| other < value) as u16;
    let choices = Vec::from_iter(values.iter().map(choice));

    let types = Vec::from_iter(policy.types.iter().zip(0..).map(|(word, index)| TypeEntry {
        name: name(word.text),
        permissive: policy.permissive.contains(&Type(index)).into(),
    }));
    let mut classes = Vec::new();
    let mut permissions = Vec::new();
    for info in &policy.classes {
        classes.push(ClassEntry {
            name: name(info.name),
            first: permissions.len() as u16,
            count: info.permissions.len() as u16,
        });
        permissions.extend(info.permissions.iter().copied().map(name));
    }
    let header = Header {
        magic: table::MAGIC,
        format: table::FORMAT,
        keys: keys.len() as u32,
        masks: masks.len() as u16,
        types: types.len() as u16,
        classes: classes.len() as u16,
        permissions: permissions.len() as u16,
    };
    let bytes = [
        header.as_bytes(),
        keys.as_bytes(),
        masks.as_bytes(),
        types.as_bytes(),
        classes.as_bytes(),
        permissions.as_bytes(),
        choices.as_bytes(),
    ]
    .concat();
    if bytes.len() > MAX_BYTES {
        let last = policy.rules.last().map(|rule| &rule.place);
        return Err(too_large(last.unwrap_or(&(0..0))));
    }
    let mut words = vec![0; bytes.len().div_ceil(size_of::<u32>())];
    words.as_mut_bytes()[..bytes.len()].copy_from_slice(&bytes);
    Ok(words)
}

/// Refuses the first `allow` that a `neverallow` forbids.
pub fn check_assertions(policy: &Resolved) -> Result<()> {
    let of_kind = |kind| policy.rules.iter().filter(move |rule| rule.kind == kind);
    let assertions = Vec::from_iter(of_kind(Kind::NeverAllow));
    for allow in of_kind(Kind::Allow) {
        for never in &assertions {
            let Some((source, target, class, mask)) = overlap(allow, never) else {
                continue;
            };
            let [source, target] = [source, target].map(|of| policy.types[usize::from(of.0)].text);
            let info = &policy.classes[usize::from(class.0)];
            let class = info.name;
            let permission = info.permissions[mask.trailing_zeros() as usize];
            let message = format!("`{source} {target}:{class} {permission}` must never be allowed");
            let hint = Hint::Against(never.place.clone(), "forbidden here");
            return Err(Error::new(message, &allow.place, hint));
        }
    }
    Ok(())
}

fn overlap(allow: &Rule, never: &Rule) -> Option<(Type, Type, Class, u32)> {
    let mut shared =
        (allow.permissions.iter()).map(|&(class, mask)| (class, mask & never.mask(class)));
    let (class, mask) = shared.find(|&(_, mask)| mask != 0)?;
    let (source, target) = pairs(allow).find(|&(source, target)| never.reaches(source, target))?;
    Some((source, target, class, mask))
}
