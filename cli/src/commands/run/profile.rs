//! `run --profile`: has a domain run unpaged and traced, and afterwards prints how to page it.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use bartizan_emulator::session::{Options, Trace};
use bartizan_pack::{Role, System};
use bartizan_process::cleanup::Group;
use bartizan_profile::{Advice, Section, Subject};
use bartizan_program::program::Program;

/// A profile that is being taken.
pub struct Profile {
    subject: Subject,
    file: PathBuf,
    _folder: Group,
}

impl Profile {
    /// Changes `system` and `options` so that the domain called `name` is traced.
    pub fn prepare(system: &mut System, name: &str, options: &mut Options) -> Result<Self> {
        let index = system.index(name)?;
        let domain = &system.domains()[index];
        ensure!(
            domain.role == Role::Guest && domain.cores.len() == 1 && !domain.starts_from_flash(),
            "`{name}` could not be paged: that takes a guest with one core of its own, and no boot loader"
        );
        let memory = domain.memory;
        let policy = system.unpage(index)?.map(|paging| paging.policy);

        let mut sections = Vec::new();
        if let Some(path) = options.sources.guest(system, index)?
            && let Program::Elf(elf) = Program::parse(bartizan_parts::read(&path)?)?
        {
            for section in elf.sections {
                let name = section.name;
                sections.extend([section.loaded, section.linked].map(|span| Section {
                    name: name.clone(),
                    span,
                }));
            }
        }
        let folder = Group::new()?;
        let file = folder.folder().join("trace");
        options.trace = Some(Trace {
            plugin: options.sources.tracer()?,
            domain: index,
            file: file.clone(),
        });
        let subject = Subject {
            name: name.to_owned(),
            memory,
            sections,
            policy,
        };
        Ok(Self {
            subject,
            file,
            _folder: folder,
        })
    }

    /// Prints the advice, once QEMU has ended.
    pub fn report(self) -> Result<()> {
        let name = self.subject.name.clone();
        let advice = Advice::new(self.subject, &bartizan_parts::read(&self.file)?);
        let advice =
            advice.map_err(|reason| anyhow!("cannot advise on paging `{name}`: {reason}"))?;
        Ok(write!(io::stdout(), "\n{advice}")?)
    }
}
