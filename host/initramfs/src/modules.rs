//! Picks kernel modules, with all that they need, out of an unpacked kernel package.
//!
//! A package has no `modules.dep` until it is installed, so dependencies come from each module's
//! own `.modinfo`. Modules are stored unpacked, which works whatever the kernel can decompress.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bartizan_program::compression;
use object::{Object, ObjectSection};

use super::archive::{Archive, Node};

/// How the names of modules' files end.
const ENDINGS: [&str; 5] = [".ko", ".ko.gz", ".ko.lz4", ".ko.xz", ".ko.zst"];
/// The most that a compressed module may expand to, with its debug information.
const MAX_MODULE: u64 = 1 << 30;

/// The modules of one kernel, and those selected so far.
pub struct Modules {
    directory: PathBuf,
    release: String,
    available: BTreeMap<String, PathBuf>,
    /// The text of `modules.builtin`: one path to a line.
    built_in: String,
    /// Each comes after all that it needs.
    selected: Vec<Module>,
}

struct Module {
    name: String,
    image: Vec<u8>,
    /// Indices into `selected` of all that must be loaded first, however indirectly.
    needs: BTreeSet<usize>,
}

impl Modules {
    /// Indexes `directory`, which is a kernel's `lib/modules/RELEASE`.
    pub fn open(directory: &Path) -> Result<Self> {
        let list = directory.join("modules.builtin");
        let built_in = bartizan_files::read(&list, MAX_MODULE)
            .with_context(|| format!("cannot read {}", list.display()))?;
        let built_in = String::from_utf8_lossy(&built_in).into_owned();
        let release = directory
            .file_name()
            .and_then(|name| name.to_str())
            .with_context(|| format!("{} is not named for a release", directory.display()))?;
        let mut available = BTreeMap::new();
        index(directory, &mut available)
            .with_context(|| format!("cannot list {}", directory.display()))?;
        Ok(Self {
            directory: directory.to_owned(),
            release: release.to_owned(),
            available,
            built_in,
            selected: Vec::new(),
        })
    }

    /// Selects `names` and what they need. Returns, in load order, the paths in the initramfs of
    /// those that no earlier call selected.
    pub fn select(&mut self, names: &[impl AsRef<str>]) -> Result<Vec<String>> {
        let first = self.selected.len();
        for name in names {
            self.visit(&canonical(name.as_ref()), &mut Vec::new())?;
        }
        let added = self.selected[first..].iter();
        Ok(added.map(|module| self.path(&module.file())).collect())
    }

    /// Adds the selected modules to `archive`, with the lists that `modprobe` reads.
    pub fn install(self, archive: &mut Archive) -> Result<()> {
        let mut dependencies = String::new();
        for module in &self.selected {
            // `modprobe` loads a line's dependencies from right to left.
            let needs = module.needs.iter().rev();
            let needs: String = needs
                .map(|&need| format!(" {}", self.selected[need].file()))
                .collect();
            dependencies += &format!("{}:{needs}\n", module.file());
            archive.add(&self.path(&module.file()), Node::Data(module.image.clone()))?;
        }
        archive.add(&self.path("modules.dep"), Node::text(&dependencies))?;
        archive.add(&self.path("modules.builtin"), Node::text(&self.built_in))
    }

    fn path(&self, file: &str) -> String {
        format!("/lib/modules/{}/{file}", self.release)
    }

    /// Selects one module and returns its index, or `None` if it is built in. `chain` holds the
    /// modules that led here.
    fn visit(&mut self, name: &str, chain: &mut Vec<String>) -> Result<Option<usize>> {
        if let Some(index) = self.selected.iter().position(|module| module.name == name) {
            return Ok(Some(index));
        }
        let Some(path) = self.available.get(name) else {
            let mut built_in = self.built_in.lines().map(Path::new).filter_map(module_name);
            ensure!(
                built_in.any(|other| other == name),
                "{} has no module `{name}`, and it is not built in",
                self.directory.display()
            );
            return Ok(None);
        };
        ensure!(
            !chain.iter().any(|link| link == name),
            "module `{name}` depends on itself"
        );
        let (image, info) = read(path).with_context(|| format!("in {}", path.display()))?;

        // A soft dependency is advice, and may name an alias or a module that was never built.
        let advised = info.advised.into_iter();
        let advised: Vec<_> = advised
            .filter(|other| self.available.contains_key(other) && !chain.contains(other))
            .collect();
        let mut needs = BTreeSet::new();
        chain.push(name.to_owned());
        for other in info.required.iter().chain(&advised) {
            let visited = self.visit(other, chain);
            if let Some(index) = visited.with_context(|| format!("`{name}` needs `{other}`"))? {
                needs.insert(index);
                needs.extend(&self.selected[index].needs);
            }
        }
        chain.pop();
        let name = name.to_owned();
        self.selected.push(Module { name, image, needs });
        Ok(Some(self.selected.len() - 1))
    }
}

impl Module {
    fn file(&self) -> String {
        format!("{}.ko", self.name)
    }
}

/// The modules that one module wants loaded before it.
#[derive(Default)]
struct Info {
    required: Vec<String>,
    advised: Vec<String>,
}

fn read(path: &Path) -> Result<(Vec<u8>, Info)> {
    let image = compression::expand(bartizan_files::read(path, MAX_MODULE)?, MAX_MODULE)?;
    let file = object::File::parse(&*image).context("not a kernel module")?;
    let section = file
        .section_by_name(".modinfo")
        .context("not a kernel module: it has no .modinfo")?;
    let mut info = Info::default();
    for field in String::from_utf8_lossy(section.data()?).split('\0') {
        if let Some(list) = field.strip_prefix("depends=") {
            let names = list.split(',').filter(|name| !name.is_empty());
            info.required.extend(names.map(canonical));
        } else if let Some(list) = field.strip_prefix("softdep=") {
            let before = list.split_whitespace().skip_while(|&word| word != "pre:");
            let names = before.skip(1).take_while(|&word| word != "post:");
            // The alias `crypto-NAME` stands for any implementation, and `NAME_generic` is one.
            let provider = |name: &str| match name.strip_prefix("crypto-") {
                Some(algorithm) => canonical(algorithm) + "_generic",
                None => canonical(name),
            };
            info.advised.extend(names.map(provider));
        }
    }
    Ok((image, info))
}

/// Records every module under `directory`, in an order that the file system has no say in.
fn index(directory: &Path, found: &mut BTreeMap<String, PathBuf>) -> std::io::Result<()> {
    let mut entries = fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            index(&path, found)?;
        } else if let Some(name) = module_name(&path) {
            found.insert(name, path);
        }
    }
    Ok(())
}

fn module_name(path: &Path) -> Option<String> {
    let file = path.file_name()?.to_str()?;
    let name = ENDINGS.iter().find_map(|ending| file.strip_suffix(ending));
    name.map(canonical)
}

/// Linux treats `-` and `_` in a module's name alike.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}
