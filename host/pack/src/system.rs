//! [`System`], the crate's entry point. It runs the stages in order and holds their results.

use std::collections::BTreeSet;
use std::fmt::{self, Debug, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bartizan_abi::measure::Digest;
use bartizan_abi::signed::PublicKey;
use bartizan_files::text::normalise;
use bartizan_keys::signing::SecretKey;
use bartizan_keys::trust::{Trust, Verified};

use crate::board::Board;
use crate::emit::{self, Image, Parts, Preview, card, qemu};
use crate::error::{Result, all, error};
use crate::model::{
    Channel, Domain, Initramfs, Kernel, Measurement, Model, Paging, Release, Role, Software,
};
use crate::plan::{self, Layout, Plan};
use crate::policy::Policy;
use crate::read::{self, Declarations, Document};
use crate::source::{Purpose, Source};
use crate::text;

/// A system that has passed every check that needs no firmware. It displays as `check` prints it.
pub struct System {
    source: Arc<Source>,
    file: Option<PathBuf>,
    model: Model,
    plan: Plan,
}

/// The file of the first program that a domain runs.
pub enum ProgramFile {
    /// One that the system file names.
    Own(PathBuf),
    /// The sample with this name.
    Sample(&'static str),
}

/// Reads and plans a system, and rehearses its packing.
///
/// Reading and planning take turns, for two reasons. `[policy]` gives types to devices, so those
/// must be shared out first. And steps that do not depend on each other report their mistakes
/// together.
fn check(source: &Source, boards: &'static [Board]) -> Result<(Model, Plan)> {
    let document = Document::parse(source)?;
    let Declarations {
        hardware,
        mut domains,
        channels,
    } = read::declarations(&document, boards)?;

    let _assigned = plan::devices::assign(&hardware, &mut domains);
    let trust = read::trust(&document, &domains);
    let measurement = read::measurement(&document, &domains);
    let boot_loader = read::boot_loader(&document, hardware.board);
    all!(_assigned, trust, measurement, boot_loader);
    plan::pins::assign(hardware.board, &mut domains, &boot_loader)?;

    let release = read::release(&document, hardware.board, &trust)?;
    if let Some(release) = &release {
        plan::release::assign(hardware.board, &mut domains).map_err(|it| it.at(&release.place))?;
    }

    let layout = plan::memory::lay_out(&hardware, &domains, &channels, measurement.as_ref());
    let policy = read::policy(&document, &domains, &channels, &trust);
    all!(layout, policy);

    let mut model = Model {
        hardware,
        domains,
        channels,
        trust,
        measurement,
        boot_loader,
        policy,
        release,
    };
    plan::policy::enforce_by_default(&mut model);
    let access = plan::policy::access_control(&model)?;
    plan::release::check_policy(&model, &access)?;
    plan::cmdline::check(&model.domains)?;
    emit::rehearse(&model, &layout)?;
    Ok((model, Plan { layout, access }))
}

impl System {
    /// Reads and checks the system file at `path`.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut system = Self::parse(&text::load(path)?, path)?;
        // A link, such as `/dev/stdin`, stands for the file that it leads to.
        let file = if path.is_symlink() {
            path.canonicalize().ok()
        } else {
            Some(path.to_owned())
        };
        system.file = file.filter(|file| file.is_file());
        Ok(system)
    }

    /// Checks `text` as if it were the file at `path`, which need not exist.
    pub fn parse(text: &str, path: impl Into<PathBuf>) -> Result<Self> {
        Self::parse_among(Board::all(), text, path.into())
    }

    /// The system that a board runs when it is given none.
    pub fn default_for(board: &Board) -> Result<Self> {
        let path = format!("boards/{}/system.toml", board.name);
        Self::parse(board.default_system, path)
    }

    /// A system that tests a board and its filtered devices, and reports on the console.
    pub fn self_test_for(board: &'static Board) -> Result<Self> {
        let name = board.name;
        let last = board.cores.default - 1;
        let filtered = board.devices.iter().filter(|device| device.filtered);
        let devices = Vec::from_iter(filtered.map(|device| &device.name));
        let text = format!(
            "board = '{name}'
             [domain.self-test]
             role = 'base'
             kernel = 'sample:self-test'
             memory = '64MiB'
             cores = '0-{last}'
             devices = {devices:?}
             on_fault = 'stop'"
        );
        Self::parse_among(std::slice::from_ref(board), &text, "self-test.toml".into())
    }

    /// Like [`Self::parse`], for a system on one of `boards`, which need not be built in.
    pub fn parse_among(boards: &'static [Board], text: &str, path: PathBuf) -> Result<Self> {
        Self::read(boards, Source::new(path, normalise(text)))
    }

    /// What the bare-metal domain called `name` will find when it boots, in the system file at `path`.
    /// Its program need not exist, and nothing is fetched or built.
    pub fn preview(path: &Path, name: &str) -> Result<Preview> {
        let mut source = Source::new(path.into(), normalise(&text::load(path)?));
        source.purpose = Purpose::Previewing(name.to_owned());
        let system = Self::read(Board::all(), source)?;
        let preview = emit::preview(&system.model, &system.plan.layout, system.index(name)?);
        preview.map_err(|error| error.within(&system.source))
    }

    fn read(boards: &'static [Board], source: Source) -> Result<Self> {
        let source = Arc::new(source);
        let (model, plan) = check(&source, boards).map_err(|error| error.within(&source))?;
        Ok(Self {
            source,
            file: None,
            model,
            plan,
        })
    }

    /// What the system file says to no purpose.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        use plan::devices::{hidden_root, needless_acceptances};
        (self.model.domains.iter()).flat_map(|it| needless_acceptances(it).chain(hidden_root(it)))
    }

    /// The regular file that it was loaded from, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Whether its image has [reference values](crate::Image::reference).
    pub fn has_reference(&self) -> bool {
        self.model.measurement.is_some()
    }

    /// The system file, and every file that it names.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.source.inputs()
    }

    /// Each series of Debian kernels that it takes a kernel or the board's device tree from.
    pub fn debian_series(&self) -> BTreeSet<&str> {
        let guests = self.model.domains.iter().filter_map(Domain::guest);
        let kernels = guests.filter_map(|guest| match &*guest.kernel {
            Kernel::Debian(series) => Some(series.as_str()),
            _ => None,
        });
        kernels.chain(emit::tree_series(&self.model)).collect()
    }

    /// Whether any domain gets the generated initramfs.
    pub fn has_generated_initramfs(&self) -> bool {
        let mut guests = self.model.domains.iter().filter_map(Domain::guest);
        guests.any(|guest| matches!(guest.initramfs, Initramfs::Generated))
    }

    /// Its board.
    pub fn board(&self) -> &'static Board {
        self.model.hardware.board
    }

    /// The board's GIC version.
    pub fn gic(&self) -> u32 {
        self.model.hardware.gic
    }

    /// How many cores the board has.
    pub fn cores(&self) -> u32 {
        self.model.hardware.cores
    }

    /// The board's RAM, in bytes.
    pub fn memory(&self) -> u64 {
        self.model.hardware.memory
    }

    /// Its domains in the order of the file, then its monitors. The boot image keeps this order.
    pub fn domains(&self) -> &[Domain] {
        &self.model.domains
    }

    /// The index among those of the domain called `name`.
    pub fn index(&self, name: &str) -> Result<usize> {
        let names = || self.domains().iter().map(|domain| domain.name.as_str());
        names().position(|known| known == name).ok_or_else(|| {
            error!("the system has no domain called `{name}`").suggest(name, names())
        })
    }

    /// Where the program of the domain at `index` comes from, unless it is Debian's or a monitor's.
    pub fn program(&self, index: usize) -> Option<ProgramFile> {
        let guest = self.domains()[index].guest()?;
        let title = guest.loader.as_ref().map_or(&guest.title, |it| &it.title);
        match &guest.kernel.value {
            Kernel::Sample(name) => Some(ProgramFile::Sample(name)),
            Kernel::Debian(_) if guest.loader.is_none() => None,
            _ => Some(ProgramFile::Own(self.source.input(title))),
        }
    }

    /// Has the domain at `index` run with all its RAM resident, and returns its `paging`.
    pub fn unpage(&mut self, index: usize) -> Result<Option<Paging>> {
        let model = &mut self.model;
        let paging = model.domains[index].paging.take();
        let measurement = model.measurement.as_ref();
        let layout = plan::memory::lay_out(
            &model.hardware,
            &model.domains,
            &model.channels,
            measurement,
        );
        self.plan.layout = layout.map_err(|error| error.within(&self.source))?;
        Ok(paging)
    }

    /// Its channels, in the order of the file. The boot image keeps this order.
    pub fn channels(&self) -> &[Channel] {
        &self.model.channels
    }

    /// The base domain, if there is one.
    pub fn base(&self) -> Option<&Domain> {
        self.model.base()
    }

    /// Its monitors.
    pub fn monitors(&self) -> impl Iterator<Item = &Domain> {
        self.model
            .domains
            .iter()
            .filter(|d| d.role == Role::Monitor)
    }

    /// The keys that its image trusts.
    pub fn trust(&self) -> &Trust {
        &self.model.trust
    }

    /// What it measures, if anything.
    pub fn measurement(&self) -> Option<&Measurement> {
        self.model.measurement.as_ref()
    }

    /// What its `[release]` says, if it has one.
    pub fn release(&self) -> Option<&Release> {
        self.model.release.as_ref()
    }

    /// Adds to its allow-list the digests that `list` gives, if it judges Linux's programs.
    pub fn allow(
        &mut self,
        list: impl FnOnce() -> anyhow::Result<Vec<Digest>>,
    ) -> anyhow::Result<()> {
        let measurement = self
            .model
            .measurement
            .as_mut()
            .filter(|it| it.programs.is_some());
        if let Some(allowed) = measurement.and_then(|it| it.allowed.as_mut()) {
            allowed.digests.extend(list()?);
        }
        Ok(())
    }

    /// Where everything is in physical memory. Packing does not change it.
    pub fn layout(&self) -> &Layout {
        &self.plan.layout
    }

    /// Adds `words` to the command line of the domain called `name`.
    pub fn append_cmdline(&mut self, name: &str, words: &str) -> Result<()> {
        let domain = self
            .model
            .domains
            .iter_mut()
            .find(|domain| domain.name == name);
        let Some(Software::Guest(guest)) = domain.map(|domain| &mut domain.software) else {
            return Err(error!("the system has no domain called `{name}`"));
        };
        guest.cmdline.value = read::cmdline(&format!("{} {words}", *guest.cmdline))?;
        plan::cmdline::check(&self.model.domains).map_err(|error| error.within(&self.source))
    }

    /// Gives each monitor of one of Debian's kernels the memory that this very kernel takes, where
    /// that is more than was set aside for it and the system file names no amount.
    pub fn fit(&mut self, parts: &mut dyn Parts) -> Result<()> {
        let layout = fit(&mut self.model, parts);
        self.plan.layout = layout.map_err(|error| error.within(&self.source))?;
        Ok(())
    }

    /// Makes the boot image. The same system and parts always give the same bytes.
    pub fn pack(&self, parts: &mut dyn Parts) -> Result<Image> {
        emit::assemble(&self.model, &self.plan, parts).map_err(|error| error.within(&self.source))
    }

    /// Checks that a monitor of this system, freshly booted, would run the payload in `file`.
    /// `built_in` gives the ELF file of a payload that the system names and does not supply.
    pub fn verify_payload(
        &self,
        file: &[u8],
        built_in: impl Fn(&str) -> anyhow::Result<Vec<u8>>,
    ) -> Result<Verified> {
        emit::verify_payload(&self.model.domains, &self.model.trust, file, built_in)
    }

    /// Signs the program in `file` as that `version` of the one that `domain` runs, if it fits there.
    pub fn sign_program(
        &self,
        domain: &str,
        file: Vec<u8>,
        key: &SecretKey,
        version: u64,
        parts: &mut dyn Parts,
    ) -> Result<Vec<u8>> {
        let system = (&self.model, &self.plan.layout);
        emit::sign_program(system, domain, file, (key, version), parts)
            .map_err(|error| error.within(&self.source))
    }

    /// The policy that it boots with.
    pub fn policy(&self) -> &Policy {
        &self.plan.access.policy
    }

    /// The key that a policy must be signed with to be loaded, if any can be.
    pub fn policy_key(&self) -> Option<PublicKey> {
        self.model.policy.key
    }

    /// The version of the policy that it boots with.
    pub fn policy_version(&self) -> u64 {
        self.model.policy.version
    }

    /// Checks that it could load `policy`, and returns what it needs that `policy` refuses.
    pub fn denied_by(&self, policy: &Policy) -> Result<Vec<impl Display + use<>>> {
        let declared = read::check_declared(&self.model.policy.types, policy);
        declared.map_err(|error| error.within(&self.source))?;
        Ok(plan::policy::denied(&self.plan.access.needs, policy))
    }

    /// The name of the board's device tree on a card.
    pub fn tree_name(&self) -> Option<&'static str> {
        card::tree_name(self.board())
    }

    /// The text of `config.txt`, if the board boots from a card.
    pub fn config_txt(&self) -> Option<String> {
        card::config_txt(&self.model)
    }

    /// QEMU's machine, its cores and its memory. The caller adds the image, console and network.
    pub fn qemu_arguments(&self) -> Vec<String> {
        qemu::arguments(&self.model.hardware)
    }

    /// The `-device` of the network card, without its `netdev`, if a domain can use one.
    pub fn qemu_network_device(&self) -> Option<&'static str> {
        qemu::network_device(&self.model.domains)
    }

    /// The `-device` of a disk, without its `drive`, if a domain can use one.
    pub fn qemu_disk_device(&self) -> Option<&'static str> {
        qemu::disk_device(&self.model.domains)
    }

    /// Defaults that go after the user's own arguments, so that those come first.
    pub fn qemu_trailing_arguments(&self) -> Vec<String> {
        qemu::trailing_arguments(&self.model.domains)
    }
}

impl Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        emit::summary(f, &self.model, &self.plan)
    }
}

impl Debug for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

/// Grows the monitors that need it, and lays out memory again.
fn fit(model: &mut Model, parts: &mut dyn Parts) -> Result<Layout> {
    let domains = &mut model.domains;
    for index in 0..domains.len() {
        if let Some(monitor) = domains[index].monitor()
            && let Some(needed) =
                emit::memory_for_fetched_kernel(monitor, &domains[monitor.watch], parts)?
        {
            domains[index].memory = needed.max(domains[index].memory);
        }
    }
    let measurement = model.measurement.as_ref();
    plan::memory::lay_out(&model.hardware, domains, &model.channels, measurement)
}
