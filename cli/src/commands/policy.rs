//! `bartizan policy`: shows, queries, compiles and signs access-control policies.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use bartizan_abi::policy::MAX_TABLE;
use bartizan_abi::signed::{self, purpose};
use bartizan_havc::{Table, table};
use bartizan_keys::keyring::{CURRENT, Keyring};
use bartizan_keys::signing::SecretKey;
use bartizan_keys::stored::Public;
use bartizan_pack::{Policy, System};
use zerocopy::IntoBytes;

use crate::output::{Kind, Outputs, Overwrite};

/// The exit status of a query whose action is refused.
const DENIED: u8 = 3;

/// What to do with a policy.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a system's policy: its own, or else the least that it needs
    Show {
        /// The system file
        system: PathBuf,
    },
    /// Say whether an action is allowed, and by which rules. The status is 3 if it is refused
    Query {
        /// A policy, or a system file (*.toml)
        policy: PathBuf,
        /// The type that acts
        source: String,
        /// The type that is acted on
        target: String,
        /// The class of the action
        class: String,
        /// The permission
        permission: String,
    },
    /// Check a policy and compile it into a table
    Compile {
        /// The policy
        policy: PathBuf,
        /// Also check it against this system file
        #[arg(long, value_name = "FILE")]
        system: Option<PathBuf>,
        /// Where to write the table [default: the policy's path, ending in .bin]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Whether it may replace a file of another kind.
        #[command(flatten)]
        overwrite: Overwrite,
    },
    /// Sign a policy, for `bartizan-agent policy load`
    Sign {
        /// The policy, or its compiled table
        policy: PathBuf,
        /// The key ring [default: that of --system]
        #[arg(long, value_name = "DIR", required_unless_present = "system")]
        ring: Option<PathBuf>,
        /// The key to sign with [default: the one that --system takes, or else the current one]
        #[arg(long, value_name = "ID")]
        key: Option<String>,
        /// A number above the version of every earlier policy
        #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u64).range(1..))]
        version: u64,
        /// Also check that this system would load it
        #[arg(long, value_name = "FILE")]
        system: Option<PathBuf>,
        /// Where to write the result [default: the policy's path, ending in .signed]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Whether it may replace a file of another kind.
        #[command(flatten)]
        overwrite: Overwrite,
    },
}

/// Runs the command.
pub fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Show { system } => {
            io::stdout().write_all(System::load(system)?.policy().text().as_bytes())?;
        }
        Command::Query {
            policy,
            source,
            target,
            class,
            permission,
        } => {
            let action = [&*source, &target, &class, &permission];
            let ending = policy.extension().unwrap_or_default();
            if ending.eq_ignore_ascii_case("toml") {
                return query(System::load(policy)?.policy(), action);
            }
            return query(&Policy::load(&policy)?, action);
        }
        Command::Compile {
            policy,
            system,
            output,
            overwrite,
        } => {
            let system = system.map(System::load).transpose()?;
            let table = compile(&policy, system.as_ref())?;
            let output = output.unwrap_or_else(|| policy.with_extension("bin"));
            let outputs = outputs(overwrite, policy, system.as_ref());
            outputs.write_only("Compiled", &output, Kind::PolicyTable, &table)?;
        }
        Command::Sign {
            policy,
            ring,
            key,
            version,
            system,
            output,
            overwrite,
        } => {
            let system = system.map(System::load).transpose()?;
            let key = signing_key(ring.as_deref(), key, system.as_ref())?;
            if let Some(system) = &system {
                let first = system.policy_version();
                ensure!(
                    version > first,
                    "the system boots with version {first}, so use a higher one"
                );
            }
            let table = match compiled(&policy)? {
                None => compile(&policy, system.as_ref())?,
                Some(table) => {
                    ensure!(
                        system.is_none(),
                        "--system needs the policy's text, not its table"
                    );
                    table
                }
            };
            let output = output.unwrap_or_else(|| policy.with_extension("signed"));
            let file = key.sign(purpose::POLICY, version, &table);
            let outputs = outputs(overwrite, policy, system.as_ref());
            outputs.write_only("Signed", &output, Kind::Signed(purpose::POLICY), &file)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn outputs(flag: Overwrite, policy: PathBuf, system: Option<&System>) -> Outputs {
    let mut outputs = Outputs::new(flag);
    outputs.reads([policy]);
    outputs.reads(system.into_iter().flat_map(System::inputs));
    outputs
}

fn query(policy: &Policy, action: [&str; 4]) -> Result<ExitCode> {
    let ruling = policy.query(action)?;
    let verdict = match (ruling.allowed, ruling.permissive) {
        (true, _) => "allowed",
        (false, true) => "denied, but not enforced: the source is permissive",
        (false, false) => "denied: no rule allows it",
    };
    let logged = if ruling.logged {
        "logged"
    } else {
        "not logged"
    };
    let mut out = io::stdout().lock();
    writeln!(out, "{verdict} ({logged})")?;
    ruling
        .rules
        .iter()
        .try_for_each(|rule| writeln!(out, "  {rule}"))?;
    Ok(if ruling.allowed || ruling.permissive {
        ExitCode::SUCCESS
    } else {
        DENIED.into()
    })
}

fn compile(path: &Path, system: Option<&System>) -> Result<Vec<u8>> {
    let policy = Policy::load(path)?;
    if let Some(system) = system {
        for need in system.denied_by(&policy)? {
            writeln!(
                io::stderr(),
                "warning: the policy denies `{need}`, which the system file implies"
            )?;
        }
    }
    Ok(policy.bytes().to_vec())
}

/// The key that is asked for, or else the one that `system` takes, or else the ring's current one.
fn signing_key(
    ring: Option<&Path>,
    id: Option<String>,
    system: Option<&System>,
) -> Result<SecretKey> {
    let expected = system.map(|system| {
        system
            .policy_key()
            .context("the system's [policy] has no `key`")
    });
    let expected = expected.transpose()?;
    let ring = match ring {
        Some(folder) => &Keyring::open(folder)?,
        None => (system.and_then(|system| system.trust().keyring())).context("pass --ring")?,
    };
    let id = id.or(expected.map(|key| Public(key).to_string()));
    let key = ring.secret_key(id.as_deref().unwrap_or(CURRENT))?;
    ensure!(
        expected.is_none_or(|expected| expected == key.public()),
        "that key is not the `key` in the system's [policy]"
    );
    Ok(key)
}

/// The file's bytes, if it is a compiled table.
fn compiled(path: &Path) -> Result<Option<Vec<u8>>> {
    // A pipe can be read only once, so it is taken for text.
    if !path.is_file() {
        return Ok(None);
    }
    let bytes = bartizan_files::read_start(path, MAX_TABLE as u64 + 1)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        !bytes.starts_with(&signed::MAGIC),
        "{} is signed already",
        path.display()
    );
    if !bytes.starts_with(&table::MAGIC) {
        return Ok(None);
    }
    let mut words = vec![0u32; bytes.len() / size_of::<u32>()];
    let sound = bytes.write_to(words.as_mut_bytes()).is_ok()
        && Table::new(&words)
            .and_then(|table| table.verify(|| ()))
            .is_ok();
    ensure!(sound, "{} is damaged: compile it again", path.display());
    Ok(Some(bytes))
}
