//! `bartizan-agent policy`: loads a signed policy, and asks about the one in force.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use bartizan_abi::control::{CALLER, Refusal};
use bartizan_abi::policy::{Answer, MAX_FILE, Names, Outcome, Piece, Status, operation};
use bartizan_abi::signed::{Unverified, purpose};
use lexopt::prelude::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::control::{self, Control};
use crate::mailbox::{Mailbox, fresh_tag};

pub const HELP: &str = "\
Loads and asks about the hypervisor's access-control policy.

Usage: bartizan-agent policy load FILE
       bartizan-agent policy status
       bartizan-agent policy query SOURCE TARGET CLASS PERMISSION

Commands:
  load    Have the monitor verify a file from `bartizan policy sign`, and put it in force.
  status  Print the policy's version, and each core's hits, misses and evictions.
  query   Print `allowed` or `denied`, for a class that the policy defines for this domain.
          The status is 3 if it is denied.";

/// The exit status of a query whose action is refused.
const DENIED: u8 = 3;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Help,
    Load(PathBuf),
    Status,
    Query([String; 4]),
}

pub fn parse(parser: &mut lexopt::Parser) -> Result<Command> {
    let mut words = Vec::new();
    while let Some(argument) = parser.next()? {
        match argument {
            Short('h') | Long("help") => return Ok(Command::Help),
            Value(word) => words.push(word),
            other => bail!(other.unexpected()),
        }
    }
    let (command, rest) = words
        .split_first()
        .context("`policy` needs `load`, `status` or `query`")?;
    Ok(match (&*command.to_string_lossy(), rest) {
        ("load", [file]) => Command::Load(file.into()),
        ("load", _) => bail!("`policy load` takes one file"),
        ("status", []) => Command::Status,
        ("status", _) => bail!("`policy status` takes no arguments"),
        ("query", [a, b, c, d]) => Command::Query([a, b, c, d].map(|w| w.to_string_lossy().into())),
        ("query", _) => bail!("`policy query` takes a source, a target, a class and a permission"),
        (other, _) => bail!("there is no command `policy {other}`"),
    })
}

pub fn run(command: Command) -> Result<ExitCode> {
    let (text, code) = match command {
        Command::Help => (HELP.to_owned(), 0),
        Command::Load(path) => {
            let version =
                load(&path).with_context(|| format!("{} was not loaded", path.display()))?;
            (format!("loaded version {version}"), 0)
        }
        Command::Status => (status()?, 0),
        Command::Query(names) => {
            if query(&names)? {
                ("allowed".to_owned(), 0)
            } else {
                ("denied".to_owned(), DENIED)
            }
        }
    };
    writeln!(io::stdout(), "{text}")?;
    Ok(code.into())
}

fn load(path: &Path) -> Result<u64> {
    let mut file = Vec::new();
    File::open(path)?
        .take(MAX_FILE as u64 + 1)
        .read_to_end(&mut file)?;
    let parts = Unverified::split(&file, purpose::POLICY).filter(|_| file.len() <= MAX_FILE);
    let parts =
        parts.with_context(|| format!("{}: use `bartizan policy sign`", Outcome::NOT_SIGNED))?;

    let mut mailbox = Mailbox::connect()?;
    let tag = fresh_tag();
    Piece::all(tag, &file).try_for_each(|piece| mailbox.write(piece.encode(&mut [0; _])))?;
    loop {
        if let Some((answered, outcome)) = Outcome::decode(mailbox.read(&mut [0; _])?)
            && answered == tag
        {
            ensure!(outcome == Outcome::LOADED, "{outcome}");
            return Ok(parts.header.version.get());
        }
    }
}

fn ask(control: &mut Control, operation: u16, data: &[u8]) -> Result<Vec<u8>> {
    control.request(control::request(operation, CALLER), data)
}

fn reply<T: FromBytes>(data: &[u8]) -> Result<T> {
    let value = T::read_from_prefix(data).ok().map(|(value, _)| value);
    value.context("the hypervisor's reply is cut short")
}

fn status() -> Result<String> {
    let data = ask(&mut Control::open()?, operation::STATUS, &[]);
    let status: Status = reply(&data.context("cannot read the policy's status")?)?;
    let version = status.version;
    let entries = status.cache_entries;
    let mut text = format!("version {version}, {entries} cache entries on each core\n");
    text += &format!("CORE {:>12} {:>12} {:>12}", "HITS", "MISSES", "EVICTIONS");
    for (core, [hits, misses, evictions]) in (0..status.cores).zip(status.counters) {
        text += &format!("\n{core:<4} {hits:>12} {misses:>12} {evictions:>12}");
    }
    Ok(text)
}

fn query(names: &[String; 4]) -> Result<bool> {
    let context = || format!("cannot ask about class `{}`", names[2]);
    let names = Names::new(names.each_ref().map(String::as_str)).context("a name is too long")?;
    let control = &mut Control::open()?;
    loop {
        let question = ask(control, operation::RESOLVE, names.as_bytes());
        match question.and_then(|question| ask(control, operation::DECIDE, &question)) {
            Err(error) if control::refusal(&error) == Some(Refusal::Stale) => {}
            answer => return Ok(reply::<Answer>(&answer.with_context(context)?)?.allowed == 1),
        }
    }
}
