//! Gathers the files of a watched kernel's modules, and has their catalogue made.
//!
//! A file that the user names must get a record. In a folder, one that this kernel could not load
//! anyway is passed over, since a root file system often keeps the modules of other kernels.

use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, io, thread};

use bartizan_kernel_map::{KernelMap, Loader, ModuleError, ModuleFile};
use bartizan_program::compression;
use sha2::{Digest, Sha256};

use super::parts::{Parts, missing};
use crate::error::{Error, Result, error};
use crate::model::{Kernel, Monitor};
use crate::plan::DomainPlan;
use crate::source::Located;
use crate::units::GIB;

/// How the names of modules' files end.
const ENDINGS: [&str; 5] = [".ko", ".ko.gz", ".ko.lz4", ".ko.xz", ".ko.zst"];
/// The most that a module may expand to, with its debug information.
const MAX_MODULE: u64 = GIB;
/// Fewer files take under a second, and would only fill the cache with each build of a driver.
const WORTH_CACHING: usize = 100;
/// Each may hold a whole module in memory.
const MAX_THREADS: usize = 8;

/// A module's file, and the index of the file or folder that led to it.
struct Found {
    path: PathBuf,
    origin: usize,
}

/// The catalogue of all that `monitor` knows to be modules of the kernel `image`.
pub(super) fn catalogue(
    monitor: &Monitor,
    watched: &DomainPlan<'_>,
    (image, map): (&[u8], &KernelMap),
    may_have_erratum: bool,
    parts: &mut dyn Parts,
) -> Result<Vec<u8>> {
    let mut origins = Vec::new();
    if let Some(kernel) = watched.domain.guest().map(|guest| &guest.kernel)
        && let Kernel::Debian(series) = &kernel.value
    {
        let folder = parts.debian_modules(series);
        origins.extend(
            folder
                .map_err(missing("the kernel's modules"))?
                .map(|value| Located {
                    value,
                    place: kernel.place.clone(),
                }),
        );
    }
    origins.extend(monitor.module_files.iter().flatten().cloned());

    // Decompressing Debian's modules takes seconds, so the files' times stand for their contents.
    let mut key = Sha256::new();
    key.update(image);
    key.update([may_have_erratum.into()]);
    let mut files = Vec::new();
    for (index, origin) in origins.iter().enumerate() {
        key.update(b"\n");
        let listed = list(origin, true, &mut |path, metadata| {
            key.update(
                path.strip_prefix(&**origin)
                    .unwrap_or(&path)
                    .as_os_str()
                    .as_encoded_bytes(),
            );
            let stamp = [
                metadata.size() as i64,
                metadata.ctime(),
                metadata.ctime_nsec(),
            ];
            key.update(format!("\0{stamp:?}"));
            files.push(Found {
                path,
                origin: index,
            });
        });
        let unreadable = |cause| error!("cannot read {}: {cause}", origin.display());
        listed.map_err(|cause| unreadable(cause).at(&origin.place))?;
    }
    let key = String::from_iter(
        key.finalize()[..16]
            .iter()
            .map(|byte| format!("{byte:02x}")),
    );
    let name = format!("modules-{}-{key}", Loader::VERSION);
    let make = || {
        let loader = map.loader(image).map_err(|cause| {
            let error = error!("the check `module-files` is unavailable: {cause}");
            (error.help(r#"to do without, write skip = ["module-files"]"#))
                .at(&monitor.payload_place)
        })?;
        Ok(describe(&loader, &origins, &files, may_have_erratum)?)
    };
    let cached = if files.len() < WORTH_CACHING {
        make()
    } else {
        parts.cached(&name, &make)
    };
    cached.map_err(|error| {
        error
            .downcast()
            .unwrap_or_else(missing("the catalogue of modules"))
    })
}

/// Visits the modules at or under `path`, in an order that the file system has no say in. Only the
/// path that `is_named` may be a link to a folder, since `build` and `source` lead to whole trees.
fn list(
    path: &Path,
    is_named: bool,
    visit: &mut impl FnMut(PathBuf, fs::Metadata),
) -> io::Result<()> {
    if path.is_dir() && (is_named || !path.is_symlink()) {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
        // As for `depmod`, a module among the updates stands in for the kernel's own.
        entries.sort_by_cached_key(|path| (path.ends_with("updates"), path.clone()));
        return entries.iter().try_for_each(|path| list(path, false, visit));
    }
    let name = path.as_os_str().as_encoded_bytes();
    if is_named
        || ENDINGS
            .iter()
            .any(|ending| name.ends_with(ending.as_bytes()))
    {
        visit(path.to_owned(), fs::metadata(path)?);
    }
    Ok(())
}

fn describe(
    loader: &Loader<'_>,
    origins: &[Located<PathBuf>],
    files: &[Found],
    may_have_erratum: bool,
) -> Result<Vec<u8>> {
    let unusable = |found: &Found, error: Error| {
        let context = format!("cannot use the module {}", found.path.display());
        error.context(context).at(&origins[found.origin].place)
    };
    let mut modules = Vec::new();
    let mut sources = Vec::new();
    let mut refused = Vec::new();
    for (found, read) in files.iter().zip(read_all(loader, files)) {
        match read.map_err(|error| unusable(found, error))? {
            Ok(module) => {
                modules.push(module);
                sources.push(found);
            }
            Err(cause) => refused.push((found, cause)),
        }
    }
    let catalogued = loader.catalogue(&modules, may_have_erratum);
    let unlinked = catalogued.refused.into_iter();
    refused.extend(unlinked.map(|(index, cause)| (sources[index], cause)));

    for (found, cause) in &refused {
        let is_peer = |other: &Found| other.origin == found.origin;
        let has_usable_peer = files.iter().filter(|other| is_peer(other)).count()
            > refused.iter().filter(|(other, _)| is_peer(other)).count();
        let cannot_load = matches!(
            cause,
            ModuleError::OtherKernel(_) | ModuleError::Unresolved(_)
        );
        if !(cannot_load && has_usable_peer) {
            let help =
                r#"leave it out, or write skip = ["module-files"] to judge no module by its file"#;
            return Err(unusable(found, error!("{cause}").help(help)));
        }
    }
    Ok(catalogued.bytes)
}

/// Reads each of `files`, several at a time.
fn read_all(loader: &Loader<'_>, files: &[Found]) -> Vec<Result<Result<ModuleFile, ModuleError>>> {
    let read = |path: &Path| {
        let file = bartizan_files::read(path, MAX_MODULE).map_err(|cause| error!("{cause}"))?;
        Ok(loader.read(&compression::expand(file, MAX_MODULE)?))
    };
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        Vec::from_iter(indices.map_while(|index| Some((index, read(&files.get(index)?.path)))))
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get);
    let mut all: Vec<_> = thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads.min(MAX_THREADS)).map(|_| scope.spawn(work)));
        let parts = workers
            .into_iter()
            .map(|it| it.join().expect("no file causes a panic"));
        parts.flatten().collect()
    });
    all.sort_by_key(|(index, _)| *index);
    all.into_iter().map(|(_, read)| read).collect()
}
