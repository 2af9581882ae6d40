//! `bartizan-agent domain`: the domain manager's command line.

mod auto;
mod balance;
mod console;
pub mod hotplug;
mod list;
mod load;
mod platform;
mod transitions;
mod update;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bartizan_abi::control::Status;
use bartizan_abi::image::{MAX_CORES, role};
use lexopt::prelude::*;

use crate::control::{name_of, named};
use crate::print;
use platform::LinuxPlatform;
use transitions::Manager;

pub const HELP: &str = "\
Lends this Linux's cores to sandboxes, and manages them.

Usage: bartizan-agent domain list [--json]
       bartizan-agent domain start NAME [--core N]
       bartizan-agent domain switch NAME [--from NAME] [--core N]
       bartizan-agent domain stop NAME [--core N]
       bartizan-agent domain restart NAME
       bartizan-agent domain load NAME FILE [--address ADDRESS]
       bartizan-agent domain update NAME FILE
       bartizan-agent domain console NAME
       bartizan-agent domain auto [OPTION]... [NAME]...

Commands:
  list     Show each domain's state, cores and time used, and each core's owner
  start    Take a core offline and give it to a sandbox. Repeat it to give more
  switch   Move a lent core straight to a sandbox
  stop     Take back a sandbox's cores, or just one. It resumes when it next has one
  restart  Scrub a sandbox, or a domain that is `restartable`, and boot it afresh
  load     Replace a stopped sandbox's program with an ELF file, arm64 Image or raw binary
  update   Restart a domain that is `updatable` with a file from `bartizan program sign`
  console  Attach to a domain's console. Ctrl-] detaches
  auto     Lend cores and take them back by Linux's load, until killed [default: every sandbox]

Options:
      --core N           The physical core that moves
      --from NAME        The sandbox that gives it up
      --address ADDRESS  Where a raw binary goes [default: 0x40000000]

Options of auto:
      --min N           The fewest cores for each sandbox [default: 0]
      --max N           The most cores for each sandbox [default: all that it can use]
      --keep N          The fewest cores for Linux [default: 1]
      --low PERCENT     Lend a core if the others would be less busy than this [default: 50]
      --high PERCENT    Take one back if Linux's cores are busier than this [default: 85]
      --period SECONDS  How often the load is measured [default: 1]";

/// A parsed command line.
#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Help,
    List { json: bool },
    Start(Target),
    Switch(Target, Option<String>),
    Stop(Target),
    Restart(String),
    Load(String, PathBuf, Option<u64>),
    Update(String, PathBuf),
    Console(String),
    Auto(auto::Settings),
}

/// A sandbox, and the core that should move if it matters which.
#[derive(Debug, PartialEq, Eq)]
pub struct Target {
    name: String,
    core: Option<u32>,
}

/// Parses what follows `domain`.
pub fn parse(parser: &mut lexopt::Parser) -> Result<Command> {
    let verb = match parser.next()? {
        Some(Value(verb)) => verb.string()?,
        Some(Short('h') | Long("help")) => return Ok(Command::Help),
        Some(other) => bail!(other.unexpected()),
        None => bail!("`domain` needs a command, such as `list`"),
    };
    let mut json = false;
    let mut core = None;
    let mut from = None;
    let mut address = None;
    let mut operands = Vec::new();
    let mut settings = auto::Settings::default();
    while let Some(argument) = parser.next()? {
        match (verb.as_str(), argument) {
            (_, Short('h') | Long("help")) => return Ok(Command::Help),
            (_, Value(operand)) => operands.push(operand),
            ("list", Long("json")) => json = true,
            ("start" | "switch" | "stop", Long("core")) => core = Some(parser.value()?.parse()?),
            ("switch", Long("from")) => from = Some(parser.value()?.string()?),
            ("load", Long("address")) => address = Some(parser.value()?.parse_with(integer)?),
            ("auto", Long(option)) => settings.set(option.to_owned(), parser)?,
            (_, other) => bail!(other.unexpected()),
        }
    }

    let mut operands = operands.into_iter();
    let mut operand = |what| (operands.next()).with_context(|| format!("`{verb}` needs a {what}"));
    let mut name = || anyhow::Ok(operand("NAME")?.string()?);
    let mut target = || name().map(|name| Target { name, core });
    let command = match verb.as_str() {
        "list" => Command::List { json },
        "start" => Command::Start(target()?),
        "switch" => Command::Switch(target()?, from),
        "stop" => Command::Stop(target()?),
        "restart" => Command::Restart(name()?),
        "load" => Command::Load(name()?, operand("FILE")?.into(), address),
        "update" => Command::Update(name()?, operand("FILE")?.into()),
        "console" => Command::Console(name()?),
        "auto" => {
            let names = operands.by_ref().map(ValueExt::string);
            Command::Auto(settings.finish(names.collect::<Result<_, _>>()?)?)
        }
        _ => bail!("there is no command `domain {verb}`"),
    };
    match operands.next() {
        Some(extra) => bail!(Value(extra).unexpected()),
        None => Ok(command),
    }
}

fn integer(text: &str) -> Result<u64, std::num::ParseIntError> {
    let text = text.replace('_', "");
    (text.strip_prefix("0x")).map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
}

/// Carries out `command`.
pub fn run(command: Command) -> Result<()> {
    // The manager is gone before anything is printed, so a slow reader holds up nobody.
    let report = match command {
        Command::Help => HELP.to_owned(),
        Command::List { json: true } => list::json(&manager()?.overview()?),
        Command::List { json: false } => list::tables(&manager()?.overview()?),
        Command::Start(Target { name, core }) => manager()?.start(&name, core)?,
        Command::Switch(Target { name, core }, from) => {
            manager()?.switch(&name, from.as_deref(), core)?
        }
        Command::Stop(Target { name, core }) => manager()?.stop(&name, core)?,
        Command::Restart(name) => manager()?.restart(&name)?,
        Command::Load(name, file, address) => load::run(&name, &file, address)?,
        Command::Update(name, file) => update::run(&name, &file)?,
        Command::Console(name) => return console::attach(&name),
        Command::Auto(settings) => return auto::run(&settings),
    };
    print(&report)
}

/// Waits for this process's turn to manage the system.
fn manager() -> Result<Manager<LinuxPlatform>> {
    Manager::new(LinuxPlatform::open()?)
}

/// The numbers of the cores in a set of bits, from the lowest.
fn cores_in(set: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..MAX_CORES as u32).filter(move |core| set & 1 << core != 0)
}

fn has_core(domain: &Status, core: u32) -> bool {
    cores_in(domain.cores).any(|own| own == core)
}

/// Whether `domain` runs only on cores that it is lent.
pub fn is_sandbox(domain: &Status) -> bool {
    domain.role == role::GUEST && domain.own_cores[0] == u8::MAX
}

/// The sandbox called `name`.
fn sandbox(domains: &[Status], name: &str) -> Result<Status> {
    let domain = named(domains, name)?;
    if !is_sandbox(domain) {
        let sandboxes = domains.iter().filter(|domain| is_sandbox(domain));
        match Vec::from_iter(sandboxes.map(name_of)).join("`, `").as_str() {
            "" => bail!("`{name}` is not a sandbox, and this system has none"),
            names => bail!("`{name}` is not a sandbox: choose from `{names}`"),
        }
    }
    Ok(*domain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Command> {
        parse(&mut lexopt::Parser::from_args(line.split_whitespace()))
    }

    #[test]
    fn options_go_anywhere_after_the_command() {
        let name = "b".to_owned();
        let core = Some(2);
        let switch = Command::Switch(Target { name, core }, Some("a".into()));
        assert_eq!(parsed("switch --core=2 b --from a").unwrap(), switch);
        let load = Command::Load("a".into(), "f".into(), Some(0x4008_0000));
        assert_eq!(parsed("load a --address 0x4008_0000 f").unwrap(), load);
        assert_eq!(parsed("stop a --help").unwrap(), Command::Help);
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, cause) in [
            ("", "needs a command"),
            ("strat a", "`domain strat`"),
            ("start", "needs a NAME"),
            ("load a", "needs a FILE"),
            ("stop a b", "\"b\""),
            ("start a --core two", "two"),
            ("restart a --core 1", "--core"),
            ("auto --mix 1", "--mix"),
            ("auto --min 2 --max 1", "--min is above --max"),
            ("auto --keep 0", "keeps at least one"),
            ("auto --low 80", "10 below --high"),
            ("auto --high 100", "below 100"),
            ("auto --period 0", "--period"),
            ("auto --period nan", "--period"),
        ] {
            let message = parsed(line).unwrap_err().to_string();
            assert!(message.contains(cause), "{line}: {message}");
        }
    }
}
