//! `bartizan attest`: fetches, verifies and exports a device's evidence, and works on lists.

mod allow_list;
mod export;

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::iter;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bartizan_abi::measure::{Digest, Entry, name};
use bartizan_abi::wire::Nonce;
use bartizan_attestation::{AllowList, Expectations, Fault, Reference, Verifier, ima};
use bartizan_proxy_api::{Client, Evidence, RequestBody, encoded};
use bartizan_quote::PublicKey;
use hex::FromHex;

use crate::output::{Outputs, Overwrite};

/// The exit status of an attestation that fails.
const FAILED: u8 = 3;
/// Room for tens of millions of records, far more than Linux could keep in RAM.
const MAX_LIST: u64 = 4 << 30;

/// With no command, asks a device for a quote and its list, through its proxy.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The device's name at its proxy
    #[arg(long, value_name = "NAME", default_value = "device")]
    device: String,
    /// Write the evidence into this folder, whatever the verdict
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    client: Client,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Verify evidence that was exported
    Verify {
        /// The folder
        evidence: PathBuf,
        /// The nonce that it must answer [default: the one in the folder, which proves no freshness]
        #[arg(long, value_name = "HEX", value_parser = nonce)]
        nonce: Option<Nonce>,
        #[command(flatten)]
        trust: Trust,
    },
    /// Print the number of entries and the SHA-256 register of an IMA list, binary or text
    Replay {
        /// The list
        list: PathBuf,
    },
    AllowList(allow_list::Args),
}

/// What evidence is judged by.
#[derive(clap::Args)]
struct Trust {
    /// Accept the release that this file from `bartizan pack` describes
    #[arg(long, value_name = "FILE", required = true)]
    reference: Vec<PathBuf>,
    /// Accept the programs in this allow-list, and no unknown one
    #[arg(long, value_name = "FILE")]
    allow: Vec<PathBuf>,
    /// The device's proxy.key, or its key.pem [default: what the proxy has; `verify` needs it]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

fn nonce(digits: &str) -> Result<Nonce> {
    Nonce::from_hex(digits.trim())
        .ok()
        .context("a nonce is 64 hexadecimal digits")
}

/// Carries out the command.
pub fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        None => {
            let trust = args.trust.load()?;
            let nonce = bartizan_keys::random()?;
            let mut outputs = Outputs::new(args.overwrite);
            outputs.reads(args.trust.inputs());
            let claim = |folder| export::Folder::claim(folder, outputs);
            let folder = args.export.map(claim).transpose()?;
            let order = RequestBody {
                nonce: Some(hex::encode(nonce)),
                ..RequestBody::default()
            };
            let evidence = args.client.post(
                &format!("devices/{}/evidence", encoded(&args.device)),
                &order,
            )?;
            if let Some(folder) = folder {
                folder.write(&evidence, &nonce)?;
            }
            judge(trust, &evidence, nonce)
        }
        Some(Command::Verify {
            evidence,
            nonce,
            trust,
        }) => {
            // Anyone can sign a folder with a key of their own.
            ensure!(trust.key.is_some(), "name the device's key with --key");
            let (evidence, own) = export::read(&evidence)?;
            judge(trust.load()?, &evidence, nonce.unwrap_or(own))
        }
        Some(Command::Replay { list }) => replay(&list).map(|()| ExitCode::SUCCESS),
        Some(Command::AllowList(args)) => allow_list::run(&args).map(|()| ExitCode::SUCCESS),
    }
}

fn unusable(path: &Path) -> impl FnOnce() -> String {
    move || format!("cannot use {}", path.display())
}

impl Trust {
    fn inputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.reference.iter().chain(&self.allow).chain(&self.key)
    }

    fn load(&self) -> Result<(Expectations, Option<PublicKey>)> {
        let mut expected = Expectations::default();
        for path in &self.reference {
            let reference = Reference::load(path).with_context(unusable(path))?;
            expected
                .releases
                .push((path.display().to_string(), Arc::new(reference)));
        }
        for path in &self.allow {
            expected.allowed.push(Arc::new(
                AllowList::load(path).with_context(unusable(path))?,
            ));
        }
        let key = self
            .key
            .as_deref()
            .map(|path| export::key(path).with_context(unusable(path)));
        Ok((expected, key.transpose()?))
    }
}

fn judge(
    (expected, key): (Expectations, Option<PublicKey>),
    evidence: &Evidence,
    nonce: Nonce,
) -> Result<ExitCode> {
    let key = key.map_or_else(
        || {
            evidence.key[..]
                .try_into()
                .context("the evidence's key is malformed")
        },
        Ok,
    )?;
    let mut verifier = Verifier::new(Arc::new(expected), 0);
    let mut out = io::stdout().lock();
    verifier.feed(&evidence.list);
    let verdict = (evidence.answering(nonce).map_err(Into::into))
        .and_then(|signed| verifier.conclude(&key, &signed).map(str::to_owned));
    let release = match verdict {
        Ok(release) => release,
        Err(failure) => {
            writeln!(out, "attestation failed: {failure}")?;
            return Ok(FAILED.into());
        }
    };
    writeln!(out, "verified against {release}")?;
    writeln!(
        out,
        "entries: {}\nregister {}: {}",
        verifier.entries(),
        ima::REGISTER,
        hex::encode(evidence.register)
    )?;
    for refusal in verifier.take_refusals() {
        writeln!(out, "{refusal} did not start")?;
    }
    for (entry, place) in retired(&evidence.list) {
        writeln!(out, "{entry} was retired by the proxy at entry {place}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The entries that pass on the proxy's word that a former list allowed them, each with the place of
/// that word.
fn retired(mut list: &[u8]) -> Vec<(Fault, u64)> {
    let mut earlier: HashMap<Digest, Vec<Fault>> = HashMap::new();
    let mut retired = Vec::new();
    for (index, Entry { digest, name }) in (0..).zip(iter::from_fn(|| Entry::take(&mut list))) {
        let same = earlier.entry(digest).or_default();
        if name == name::RETIRED.as_bytes() {
            retired.extend(same.drain(..).map(|entry| (entry, index)));
        } else if !name.starts_with(name::REFUSED.as_bytes()) {
            let name = name.to_vec();
            same.push(Fault {
                index,
                name,
                digest,
            });
        }
    }
    retired
}

fn replay(path: &Path) -> Result<()> {
    let file = bartizan_files::open_stream(path, MAX_LIST)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let replayed = ima::replay(BufReader::with_capacity(1 << 20, file), |_| ());
    let mut replayed = replayed.with_context(|| format!("{} is damaged", path.display()))?;
    replayed.registers.entry(ima::REGISTER).or_default();
    let mut out = io::stdout().lock();
    writeln!(out, "entries: {}", replayed.entries)?;
    for (index, value) in replayed.registers {
        writeln!(out, "register {index}: {}", hex::encode(value))?;
    }
    Ok(())
}
