//! Supplies a system with everything that its file does not name by path.
//!
//! Each part comes from a flag of [`Sources`] if one is given. Otherwise Bartizan's own programs are
//! built or taken from the release archive, and Debian's are fetched as the system's lock file records.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bartizan_fetch::cache;
use bartizan_fetch::debian::Part;
use bartizan_fetch::linux::{self, Kernel};
use bartizan_fetch::lock::Lock;
use bartizan_files::{SHARED, create};
use bartizan_initramfs::Initramfs;
use bartizan_keys::signing::SecretKey;
use bartizan_pack::{Board, Image, InitramfsRequest, ProgramFile, System};
use bartizan_process::progress;
use bartizan_workspace::{self as workspace, release};

/// As much as a system file may name for one domain.
const MAX_PART: u64 = 1 << 30;

/// A change to a generated initramfs, made just before it is built.
pub type Edit = Arc<dyn Fn(&mut Initramfs) + Send + Sync>;

/// Where the parts come from. Whatever is not given is built or fetched.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Local files, in place of building and fetching")]
pub struct Sources {
    /// A folder of built programs, as `cargo xtask firmware` writes it
    #[arg(long, value_name = "DIR")]
    pub firmware: Option<PathBuf>,
    /// An unpacked kernel package, or an Image with its drivers built in, to stand for debian:*
    #[arg(long, value_name = "PATH")]
    pub kernel: Option<PathBuf>,
    /// A statically linked BusyBox for arm64
    #[arg(long, value_name = "FILE")]
    pub busybox: Option<PathBuf>,
    /// A folder of the files that a board boots from, such as start4.elf, to stand for Debian's
    #[arg(long, value_name = "DIR")]
    pub boot_loader: Option<PathBuf>,
    /// A program that signs with a boot key that is kept elsewhere, as a Pi's HSM wrapper does
    #[arg(
        long,
        value_name = "PROGRAM",
        env = "BARTIZAN_SIGN_WITH",
        help_heading = "Options"
    )]
    pub sign_with: Option<PathBuf>,
    /// Changes to the base domain's generated initramfs.
    #[arg(skip)]
    pub edits: Vec<Edit>,
}

impl Sources {
    fn supplier(&self, system: &System) -> Result<Supplier<'_>> {
        Ok(Supplier {
            sources: self,
            base: system.base().map(|base| base.name.clone()),
            lock: Lock::of(system)?,
            has_asked_for_linux: false,
        })
    }

    /// [Signs](System::sign_program) a new program for one of the domains of `system`.
    pub fn sign_program(
        &self,
        system: &System,
        domain: &str,
        file: Vec<u8>,
        key: &SecretKey,
        version: u64,
    ) -> Result<Vec<u8>> {
        Ok(system.sign_program(domain, file, key, version, &mut self.supplier(system)?)?)
    }

    /// Packs `system` into a boot image, from the packages that its lock file records. Its layout is
    /// first made to [fit](System::fit) the kernel.
    pub fn pack(&self, system: &mut System) -> Result<Image> {
        if let Some(path) = self.inputs().find(|path| !path.exists()) {
            bail!("{} does not exist", path.display());
        }
        if let Some(path) = &self.kernel {
            ensure!(
                path.extension().is_none_or(|ending| ending != "deb") || path.is_dir(),
                "--kernel takes a package once it is unpacked: dpkg-deb -x {} FOLDER",
                path.display()
            );
        }
        for warning in system.warnings() {
            progress("Warning", warning);
        }
        if let Some(root) = system
            .release()
            .and_then(|release| release.root.clone())
            .filter(|root| root.is_listed)
        {
            system.allow(|| list_root(&root.path))?;
        }
        let mut supplier = self.supplier(system)?;
        system.fit(&mut supplier)?;
        let image = system.pack(&mut supplier)?;
        supplier.lock.save()?;
        if self.kernel.is_some() && !supplier.has_asked_for_linux {
            progress(
                "Warning",
                "--kernel is unused: it stands for a `debian:` kernel, and the system names none",
            );
        }
        Ok(image)
    }

    /// The files and folders that the flags name.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        [
            &self.firmware,
            &self.kernel,
            &self.busybox,
            &self.boot_loader,
        ]
        .into_iter()
        .flatten()
    }

    /// The path of one of Bartizan's own programs.
    pub fn program(&self, package: &str, binary: &str) -> Result<PathBuf> {
        self.prebuilt_or(binary, || workspace::build(package, binary))
    }

    /// The path of the plugin by which QEMU traces a domain.
    pub fn tracer(&self) -> Result<PathBuf> {
        self.prebuilt_or(release::TRACER, || workspace::build_tracer(false))
    }

    /// The path of the first program that the domain at `index` runs, unless it is Debian's kernel.
    pub fn guest(&self, system: &System, index: usize) -> Result<Option<PathBuf>> {
        let path = |file| match file {
            ProgramFile::Own(path) => Ok(path),
            ProgramFile::Sample(name) => self.program(
                &format!("bartizan-sample-{name}"),
                &format!("sample-{name}"),
            ),
        };
        system.program(index).map(path).transpose()
    }

    fn prebuilt_or(
        &self,
        binary: &str,
        build: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<PathBuf> {
        let Some(folder) = &self.firmware else {
            return release::program(binary).map_or_else(build, Ok);
        };
        let path = folder.join(binary);
        ensure!(
            path.is_file(),
            "{} has no {binary}; `cargo xtask firmware` writes a complete folder",
            folder.display()
        );
        Ok(path)
    }

    /// The path of a board's hypervisor, which has its symbols.
    pub fn hypervisor(&self, board: &Board, gic: u32) -> Result<PathBuf> {
        let binary = (board.firmware.binary(gic))
            .with_context(|| format!("{} has no GICv{gic}", board.name))?;
        self.program(&board.firmware.package, binary)
    }

    /// The path of the agent.
    pub fn agent(&self) -> Result<PathBuf> {
        self.program("bartizan-agent", "bartizan-agent")
    }

    /// The ELF file of a built-in payload.
    pub fn payload(&self, name: &str) -> Result<Vec<u8>> {
        self.read_program(name)
    }

    /// The names on the card of the boot loader's files.
    pub fn boot_loader_names<'a>(&self, system: &'a System) -> Vec<&'a str> {
        let files = system.board().card.iter().flat_map(|card| &card.files);
        let names = files.map(|(name, _)| name.as_str());
        names.filter(|name| self.supplies(name)).collect()
    }

    /// The boot loader's files, by their names on the card.
    pub fn boot_loader_files(&self, system: &System) -> Result<BTreeMap<String, Vec<u8>>> {
        let board = system.board();
        let Some(card) = &board.card else {
            return Ok(BTreeMap::new());
        };
        let mut lock = Lock::of(system)?;
        let mut files = BTreeMap::new();
        for (name, in_package) in card.files.iter().filter(|(name, _)| self.supplies(name)) {
            let path = match &self.boot_loader {
                Some(folder) => folder.join(name),
                None => {
                    let package = lock.unpacked(Part::BootLoader(&card.package));
                    package.map_err(or_pass("--boot-loader"))?.join(in_package)
                }
            };
            files.insert(name.clone(), read(&path)?);
        }
        lock.save()?;
        Ok(files)
    }

    /// Whether the card gets the boot loader's file `name`. The text files are Debian's copy of its
    /// licence, which a user's own boot loader need not have.
    fn supplies(&self, name: &str) -> bool {
        self.boot_loader.is_none() || !name.ends_with(".txt")
    }

    /// Reads the program `name` of the package `bartizan-NAME`.
    fn read_program(&self, name: &str) -> Result<Vec<u8>> {
        read(&self.program(&format!("bartizan-{name}"), name)?)
    }
}

/// The digest of each file in a release's root. No Linux can write that, so it is its own allow-list.
fn list_root(path: &Path) -> Result<Vec<[u8; 32]>> {
    let name = path.display();
    let listing = bartizan_sources::list(path, &[]).with_context(|| {
        format!("cannot list the programs in {name}; for a root that is not ext2, 3 or 4, set `list_root = false` and name a list as `allow`")
    })?;
    for note in listing.notes {
        progress("Note", format_args!("{name}: {note}"));
    }
    Ok(listing
        .files
        .into_iter()
        .map(|(_, digest)| digest)
        .collect())
}

/// Answers the packer's requests during one [`Sources::pack`].
struct Supplier<'a> {
    sources: &'a Sources,
    base: Option<String>,
    lock: Lock,
    has_asked_for_linux: bool,
}

impl Supplier<'_> {
    /// The Image that stands for `debian:SERIES`, and its modules if it has any.
    fn linux(&mut self, series: &str) -> Result<(PathBuf, Option<PathBuf>)> {
        self.has_asked_for_linux = true;
        if let Some(image) = self.sources.kernel.as_ref().filter(|path| path.is_file()) {
            return Ok((image.clone(), None));
        }
        let kernel = self.kernel_package(series)?;
        Ok((kernel.image, Some(kernel.modules)))
    }

    fn kernel_package(&mut self, series: &str) -> Result<Kernel> {
        self.has_asked_for_linux = true;
        match &self.sources.kernel {
            Some(root) if root.is_dir() => Kernel::unpacked(root),
            _ => Kernel::unpacked(&self.fetch(Part::Kernel(series), "--kernel")?),
        }
    }

    fn busybox(&mut self) -> Result<PathBuf> {
        match &self.sources.busybox {
            Some(path) => Ok(path.clone()),
            None => linux::busybox_in(&self.fetch(linux::BUSYBOX, "--busybox")?),
        }
    }

    fn fetch(&mut self, part: Part<'_>, flag: &str) -> Result<PathBuf> {
        self.lock.unpacked(part).map_err(or_pass(flag))
    }
}

/// Adds to a failed fetch the `flag` that makes fetching needless.
fn or_pass(flag: &str) -> impl FnOnce(anyhow::Error) -> anyhow::Error {
    move |error| anyhow!("{error:#}\nYou can also pass a copy of your own with {flag}")
}

impl bartizan_pack::Parts for Supplier<'_> {
    fn hypervisor(&mut self, board: &Board, gic: u32) -> Result<Vec<u8>> {
        read(&self.sources.hypervisor(board, gic)?)
    }

    fn monitor_runtime(&mut self) -> Result<Vec<u8>> {
        self.sources.read_program("monitor-runtime")
    }

    fn payload(&mut self, name: &str) -> Result<Vec<u8>> {
        self.sources.payload(name)
    }

    fn debian_kernel(&mut self, series: &str) -> Result<Vec<u8>> {
        read(&self.linux(series)?.0)
    }

    fn has_debian_modules(&self) -> bool {
        !(self.sources.kernel.as_ref()).is_some_and(|path| path.is_file())
    }

    fn debian_modules(&mut self, series: &str) -> Result<Option<PathBuf>> {
        Ok(self.linux(series)?.1)
    }

    fn cached(&mut self, name: &str, make: &dyn Fn() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        const FILE: &str = "contents";
        let fill = |folder: &Path| Ok(create(folder.join(FILE), make()?, SHARED)?);
        read(&cache::entry(name, fill)?.join(FILE))
    }

    fn debian_tree(&mut self, series: &str, file: &str) -> Result<Vec<u8>> {
        let kernel = self.kernel_package(series)?;
        let path = kernel.device_tree(file);
        ensure!(
            path.exists(),
            "Linux {} comes without {file}; choose a kernel for this board, or set `device_tree`",
            kernel.release
        );
        read(&path)
    }

    fn sample(&mut self, name: &str) -> Result<Vec<u8>> {
        self.sources.read_program(&format!("sample-{name}"))
    }

    fn pager_worker(&mut self, crypto_extension: bool) -> Result<Vec<u8>> {
        let ending = if crypto_extension { "-crypto" } else { "" };
        self.sources.read_program(&format!("pager-worker{ending}"))
    }

    fn initramfs(&mut self, request: &InitramfsRequest<'_>) -> Result<Vec<u8>> {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let agent = self.sources.agent()?;
        let mut initramfs = Initramfs::new(agent, self.busybox()?);
        if let Some(series) = request.debian_series {
            initramfs.module_dir = self.linux(series)?.1;
        }
        initramfs.monitors = owned(&request.monitors);
        initramfs.measures = request.measures.as_deref().map(owned);
        initramfs.load = owned(&request.modules);
        // One image serves a fleet, and only a device's identity says whether it has a tunnel.
        if !request.monitors.is_empty() {
            initramfs.carry.push("wireguard".into());
        }
        if self.base.as_deref() == Some(request.domain) {
            for edit in &self.sources.edits {
                edit(&mut initramfs);
            }
        }
        initramfs.build()
    }
}

/// Reads a program, a kernel or another such part.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    read_within(path, MAX_PART)
}

/// Reads a regular file of at most `limit` bytes, and names it in an error.
pub fn read_within(path: &Path, limit: u64) -> Result<Vec<u8>> {
    bartizan_files::read(path, limit).with_context(|| format!("cannot read {}", path.display()))
}
