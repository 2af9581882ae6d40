//! Signs a program for a domain that is `updatable`, once it is known to fit that domain.

use bartizan_abi::image::{Downloads, MAX_NAME, Span};
use bartizan_abi::machine::RAM;
use bartizan_abi::program::Manifest;
use bartizan_abi::signed::{self, purpose};
use bartizan_keys::signing::SecretKey;
use bartizan_program::program::Program;
use sha2::{Digest, Sha256};
use zerocopy::{FromZeros, IntoBytes};

use super::boot::Boot;
use super::guest;
use super::parts::{self, Parts};
use crate::error::{Error, Result, error};
use crate::model::{Domain, Model};
use crate::plan::{self, Layout};
use crate::read::pins::pinned;
use crate::units::{Addresses, Size};

/// What the hypervisor is told of the updates of `domain`, which boots `kernel` as `boot` says.
pub(super) fn describe(
    model: &Model,
    domain: &Domain,
    kernel: &Program,
    boot: &Boot,
    downloads: &mut Downloads,
) -> Result<()> {
    if let Some(updates) = domain.updates {
        downloads.version = updates.version;
        downloads.layout = layout(model, domain, &pins(domain, kernel)?, room(domain, boot));
    }
    Ok(())
}

/// The file that gives the domain called `name` the program in `file`, as `version`.
pub(crate) fn sign_program(
    (model, placed): (&Model, &Layout),
    name: &str,
    file: Vec<u8>,
    (key, version): (&SecretKey, u64),
    parts: &mut dyn Parts,
) -> Result<Vec<u8>> {
    let plans = plan::domains(model, placed);
    let plan = plans
        .iter()
        .find(|plan| plan.domain.name == name)
        .ok_or_else(|| {
            let names = model.domains.iter().map(|domain| domain.name.as_str());
            error!("the system has no domain called `{name}`").suggest(name, names)
        })?;
    let domain = plan.domain;
    let (Some(updates), Some(own)) = (domain.updates, domain.guest()) else {
        let cure = if domain.is_linux() || domain.guest().is_none() {
            "only a bare-metal guest can be: ship a release instead"
        } else {
            "give it updatable = true, and ship that image first"
        };
        return Err(error!("`{name}` is not updatable")
            .at(&domain.place)
            .help(cure));
    };
    if version <= updates.version {
        let least = updates.version;
        return Err(
            error!("the version has to be above {least}, which `{name}` boots with")
                .at(&domain.place),
        );
    }

    let kernel = parts::kernel(own, parts)?;
    let initramfs = parts::initramfs(plan, own, None, parts)?;
    let room = room(
        domain,
        &guest::boot(plan, own, &kernel, initramfs.as_deref(), None)?,
    );
    let resident = pins(domain, &kernel)?;
    if file.starts_with(&signed::MAGIC) {
        return Err(error!("it is signed already").help("give the program as it was built"));
    }
    let program = Program::parse(file).map_err(Error::from)?;
    // Any file at all passes for a raw binary.
    if matches!(program, Program::Raw(_)) && !matches!(*kernel, Program::Raw(_)) {
        return Err(error!(
            "it is neither an ELF file nor an Image, as the `kernel` of `{name}` is"
        ));
    }
    if program.is_linux() {
        return Err(error!("it is Linux, and `{name}` is a bare-metal guest"));
    }
    if let Some(span) = (pins(domain, &program)?.into_iter())
        .find(|&span| !resident.iter().any(|it| it.contains(span)))
    {
        return Err(error!("its pinned sections take {}, which `{name}` does not pin", Addresses(span))
            .help("pins cannot change while the system runs: pin ranges with room to grow, and ship that image first"));
    }

    let load_address = own.load_address.as_ref().map(|address| address.value);
    program.check_address(RAM, load_address)?;
    let elf = program.locate(RAM, load_address);
    if !room.contains(elf.extent()) {
        return Err(error!(
            "it needs {}, but `{name}` has room at {}",
            Addresses(elf.extent()),
            Addresses(room)
        ));
    }
    let (bytes, loads) = elf.packed();
    if bytes.len() as u64 > updates.max_download {
        let [size, most] = [bytes.len() as u64, updates.max_download].map(Size);
        return Err(error!(
            "it has {size} to load, and the `max_download` of `{name}` is {most}"
        ));
    }
    let mut manifest = Manifest {
        layout: layout(model, domain, &resident, room),
        digest: Sha256::digest(&bytes).into(),
        entry: elf.entry,
        ..Manifest::new_zeroed()
    };
    manifest.domain[..name.len()].copy_from_slice(name.as_bytes());
    manifest.segments.as_mut_bytes()[..loads.as_bytes().len()].copy_from_slice(loads.as_bytes());
    Ok([
        key.sign(purpose::PROGRAM, version, manifest.as_bytes()),
        bytes,
    ]
    .concat())
}

fn pins(domain: &Domain, kernel: &Program) -> Result<Vec<Span>> {
    let paging = domain.paging.as_ref();
    paging.map_or(Ok(Vec::new()), |paging| {
        pinned(domain, paging, Some(kernel))
    })
}

/// The RAM below the files that an update leaves in place.
fn room(domain: &Domain, boot: &Boot) -> Span {
    let kept = [boot.contents.tree, boot.contents.initramfs]
        .into_iter()
        .flatten();
    let end = kept
        .map(|span| span.start)
        .fold(RAM + domain.memory, u64::min);
    Span::new(RAM, end - RAM)
}

/// Devices in the field compare this, so what goes into it never changes.
fn layout(model: &Model, domain: &Domain, pins: &[Span], room: Span) -> [u8; 32] {
    let mut hash = Sha256::new();
    let system = model.release.as_ref().map_or("", |release| &release.name);
    for name in [model.hardware.board.name, system, &domain.name] {
        hash.update(format!("{name:\0<MAX_NAME$}"));
    }
    hash.update([model.hardware.gic.into(), domain.memory, room.size].as_bytes());
    hash.update(pins.as_bytes());
    hash.finalize().into()
}
