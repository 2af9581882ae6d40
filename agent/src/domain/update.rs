//! `domain update`: gives a domain a signed program, and restarts it.
//!
//! The program goes to the hypervisor, and its signed head to the monitor. The domain runs on
//! undisturbed until both have accepted it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bartizan_abi::control::Status;
use bartizan_abi::image::unpadded;
use bartizan_abi::program::{Answer, HEAD, Manifest, Offer};
use bartizan_abi::signed::{Unverified, purpose};
use zerocopy::FromBytes;

use super::{load, manager};
use crate::control::{Control, name_of, named};
use crate::mailbox::{Mailbox, fresh_tag};

const NOT_SIGNED: &str = "it is not a signed program: use `bartizan program sign`";

/// Makes the signed program at `path` that of the domain `name`.
pub fn run(name: &str, path: &Path) -> Result<String> {
    let domain = *named(manager()?.domains(), name)?;
    let done = update(&domain, path);
    done.with_context(|| format!("cannot update `{name}` with {}", path.display()))
}

fn update(domain: &Status, path: &Path) -> Result<String> {
    let name = name_of(domain);
    ensure!(
        domain.version != 0,
        "the system file does not make it `updatable`"
    );
    let mut file = Vec::new();
    File::open(path)?
        .take(HEAD as u64 + domain.download_max + 1)
        .read_to_end(&mut file)?;
    let (head, program) = file.split_first_chunk().context(NOT_SIGNED)?;
    let signed = Unverified::split(head, purpose::PROGRAM).context(NOT_SIGNED)?;
    let manifest = Manifest::read_from_bytes(signed.body)
        .ok()
        .context(NOT_SIGNED)?;
    let owner = unpadded(&manifest.domain).escape_debug();
    ensure!(
        manifest.domain == domain.name,
        "it is a program for `{owner}`"
    );
    let version = signed.header.version.get();
    let running = domain.version;
    ensure!(
        version > running,
        "it is version {version}, and `{name}` has version {running}"
    );
    ensure!(
        program.len() as u64 <= domain.download_max,
        "it is larger than max_download"
    );

    // While this is open, no other download can come between the program and its head.
    let mut control = Control::open()?;
    load::download(&mut control, domain.domain, program)?;
    let mut mailbox = Mailbox::connect()?;
    let offer = Offer {
        tag: fresh_tag(),
        domain: domain.domain,
        head: *head,
    };
    mailbox.write(offer.encode(&mut [0; _]))?;
    loop {
        let answer = Answer::decode(mailbox.read(&mut [0; _])?);
        if let Some(answer) = answer.filter(|answer| answer.tag == offer.tag) {
            answer.outcome?;
            return Ok(format!(
                "{name} restarts with version {version}, which lasts until the board resets"
            ));
        }
    }
}
