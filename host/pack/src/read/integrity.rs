//! Reads the keys of a `[monitor.NAME]` that only `kernel-integrity` has.

use std::path::PathBuf;

use bartizan_abi::integrity::{Check, Feature, MAX_EXPECTED_MODULES, ModuleName, Permission};
use bartizan_kernel_map::{DebugInfo, Rules};
use bartizan_program::compression;

use super::document::{Entry, Table};
use super::files::file_within;
use crate::error::{Error, Result, error};
use crate::model::KERNEL_INTEGRITY;
use crate::source::{Located, Source};
use crate::units::GIB;

/// The first four are in the order of [`Feature::ALL`].
pub(super) const KEYS: [&str; 8] = [
    "function_tracing",
    "kprobes",
    "bpf",
    "modules",
    "expected_modules",
    "skip",
    "debug_info",
    "module_files",
];
/// A distribution's `vmlinux` can be over the limit for other files. None of it goes into the
/// image.
const MAX_DEBUG_INFO: u64 = 4 * GIB;
const PERMISSIONS: [(&str, Permission); 3] = [
    ("allow", Permission::Allow),
    ("report", Permission::Report),
    ("forbid", Permission::Forbid),
];

pub(super) fn rules(table: &Table<'_>, is_built_in: bool) -> Result<Rules> {
    if let Some(entry) = KEYS.iter().find_map(|key| table.get(key))
        && !is_built_in
    {
        return Err(error!("`{}` is only for {KERNEL_INTEGRITY}", entry.key).at(&entry.key_place));
    }
    let skipped = table.optional("skip", |list| each(list, |item| item.choice(&Check::ALL)))?;
    let expected = table.optional("expected_modules", |list| match each(list, module_name)? {
        names if names.len() > MAX_EXPECTED_MODULES => Err(error!(
            "at most {MAX_EXPECTED_MODULES} modules can be expected"
        )),
        names => Ok(names),
    })?;
    let mut rules = Rules {
        skipped: skipped.unwrap_or_default(),
        expected_modules: expected.unwrap_or_default(),
        ..Rules::default()
    };
    for (feature, key) in Feature::ALL.into_iter().zip(KEYS) {
        let read = |entry: &Entry<'_>| match (entry.choice(&PERMISSIONS)?, seen_by(feature)) {
            (Permission::Report | Permission::Forbid, Some(check))
                if rules.skipped.contains(&check) =>
            {
                Err(error!(
                    "this needs the check `{}`, which is skipped",
                    check.name()
                ))
            }
            (permission, _) => Ok(permission),
        };
        if let Some(permission) = table.optional(key, read)? {
            rules.permissions[feature as usize] = permission;
        }
    }
    Ok(rules)
}

/// The watched kernel's `vmlinux` or BTF, if the table names a file.
pub(super) fn debug_info(table: &Table<'_>, source: &Source) -> Result<Option<DebugInfo>> {
    table.optional("debug_info", |entry| {
        let file = file_within(source, entry, MAX_DEBUG_INFO)?;
        let file = compression::expand(file, MAX_DEBUG_INFO).map_err(Error::from);
        let info = file.and_then(|file| DebugInfo::parse(&file).map_err(|cause| error!("{cause}")));
        let context = format!("cannot use {}", entry.text()?);
        info.map_err(|error| error.context(context))
    })
}

/// The files and folders that `module_files` names. They are read when the system is packed.
pub(super) fn module_files(
    table: &Table<'_>,
    source: &Source,
) -> Result<Option<Vec<Located<PathBuf>>>> {
    let path = |item: &Entry<'_>| {
        let path = source.input(item.text()?);
        match path.metadata() {
            Ok(_) => Ok(item.locate(path)),
            Err(cause) => Err(error!("cannot read {}: {cause}", path.display())
                .help("paths start from the system file's folder")),
        }
    };
    table.optional("module_files", |list| each(list, path))
}

/// The check without which the use of `feature` goes unseen.
fn seen_by(feature: Feature) -> Option<Check> {
    match feature {
        Feature::FunctionTracing | Feature::Kprobes => None,
        Feature::Bpf => Some(Check::ExecutableMemory),
        Feature::Modules => Some(Check::Modules),
    }
}

fn each<T>(list: &Entry<'_>, read: impl Fn(&Entry<'_>) -> Result<T>) -> Result<Vec<T>> {
    let read = |item: &Entry<'_>| read(item).map_err(|error| error.at(&item.place));
    list.items().iter().map(read).collect()
}

/// Linux writes `_` where a module's file has `-`.
fn module_name(item: &Entry<'_>) -> Result<ModuleName> {
    let text = item.text()?.trim().replace('-', "_");
    let mut name: ModuleName = [0; _];
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    if !(1..name.len()).contains(&text.len()) || !text.bytes().all(is_plain) {
        return Err(error!("`{}` is not the name of a module", item.text()?)
            .help(r#"write it as `lsmod` shows it, like "virtio_net""#));
    }
    name[..text.len()].copy_from_slice(text.as_bytes());
    Ok(name)
}
