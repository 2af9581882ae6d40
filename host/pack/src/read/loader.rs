//! Reads a domain's `boot_loader`, and notices a `kernel` that is one itself.

use bartizan_program::elf::Elf;
use bartizan_program::program::Program;

use super::document::Table;
use super::files::file;
use crate::error::{Error, Result, error};
use crate::model::{Domain, Guest, Kernel, Loader, Role};
use crate::source::Source;
use crate::units::Addresses;

/// The boot loader of `guest`, whose other keys have been read.
pub(super) fn loader(table: &Table<'_>, source: &Source, guest: &Guest) -> Result<Option<Loader>> {
    let named = table.optional("boot_loader", |entry| {
        let title = entry.text()?;
        if !guest.kernel.is_linux() {
            return Err(error!("a `boot_loader` can boot only Linux")
                .against(&guest.kernel.place, "this is not an arm64 Linux Image")
                .help("to stop at U-Boot's prompt, make that the `kernel`"));
        }
        let program = Program::parse(file(source, entry)?).map_err(Error::from);
        let program = program.map_err(|error| error.context(format!("cannot run {title}")))?;
        Ok(Loader {
            program: in_flash(&program, title)?,
            title: title.to_owned(),
            boots_kernel: true,
            place: entry.place.clone(),
        })
    })?;
    match &guest.kernel.value {
        Kernel::File(program) if program.is_u_boot_for_virt() && guest.load_address.is_none() => {
            let place = &guest.kernel.place;
            Ok(Some(Loader {
                program: in_flash(program, &guest.title).map_err(|error| error.at(place))?,
                title: guest.title.clone(),
                boots_kernel: false,
                place: place.clone(),
            }))
        }
        _ => Ok(named),
    }
}

fn in_flash(program: &Program, title: &str) -> Result<Elf> {
    let elf = program.locate(Loader::FLASH.start, None).into_owned();
    let extent = elf.extent();
    if matches!(program, Program::Image { .. }) {
        return Err(error!("{title} is a kernel's Image, and not a boot loader"));
    }
    if !Loader::FLASH.contains(extent) {
        let needs = Addresses(extent);
        let flash = Addresses(Loader::FLASH);
        return Err(error!("{title} needs {needs}, but the flash is {flash}"));
    }
    Ok(elf)
}

/// Refuses a boot loader in a domain that cannot have a flash.
pub(super) fn check(domain: &Domain) -> Result<()> {
    let Some(loader) = domain.loader() else {
        return Ok(());
    };
    let what = match domain.role {
        Role::Base => "the base",
        _ if domain.sandbox.is_some() => "a sandbox",
        _ if domain.paging.is_some() => "a paged domain",
        _ if domain.updates.is_some() => "an `updatable` domain",
        _ => return Ok(()),
    };
    let title = &loader.title;
    Err(
        error!("{title} starts from flash, which {what} does not have")
            .at(&loader.place)
            .help(
                "run it in a guest that has `cores` of its own, and is neither paged nor updatable",
            ),
    )
}
