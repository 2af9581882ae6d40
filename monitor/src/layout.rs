//! Who may do what to each part of the monitor domain.
//!
//! Nothing is both writable and executable, and the payload can reach nothing of the runtime's.

use core::fmt;

use bartizan_abi::bundle::CHUNK;
use bartizan_abi::image::{ADDRESS_LIMIT, PAGE, Span};
use bartizan_abi::machine::{GIC_DISTRIBUTOR, RAM, UART, WATCH_WINDOW};
use bartizan_abi::monitor::{
    CONFIG, Config, Environment, MAGIC, MAX_MEMORY, PAYLOAD, PAYLOAD_STACK, PayloadHeader, RUNTIME,
    SETTINGS, STAGING, VERSION,
};

use crate::tables::{Access, Tables};

/// Covers the distributor and either kind of per-core interface.
const GIC: Span = Span::new(GIC_DISTRIBUTOR, 2 << 20);

/// Where the linker put the parts of the runtime, whose code starts at [`RUNTIME`].
pub struct Sections {
    /// The first page of read-only data.
    pub rodata: u64,
    /// The first page of writable data.
    pub data: u64,
    /// The page between that and the stack.
    pub guard: u64,
    /// The end of the stack.
    pub stack_top: u64,
}

/// What is wrong with the boot image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The configuration is of another version, or makes no sense.
    Config,
    /// Two ranges overlap, or one is not whole pages.
    Unmappable,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Config => "the configuration was not packed for this runtime",
            Self::Unmappable => "the domain's memory cannot be mapped",
        })
    }
}

/// Checks the configuration and maps the domain, with no payload in it.
pub fn map(tables: &mut Tables, runtime: &Sections, config: &Config) -> Result<(), Error> {
    check_config(config).ok_or(Error::Config)?;

    let settings = between(SETTINGS, config.settings.end().next_multiple_of(PAGE));
    let own = [
        (GIC, Access::Device),
        (Span::new(UART, PAGE), Access::Device),
        (between(RUNTIME.start, runtime.rodata), Access::RuntimeCode),
        (between(runtime.rodata, runtime.data), Access::RuntimeRead),
        (between(runtime.data, runtime.guard), Access::RuntimeWrite),
        (
            between(runtime.guard + PAGE, runtime.stack_top),
            Access::RuntimeWrite,
        ),
        (CONFIG, Access::RuntimeWrite),
        (PAYLOAD, Access::RuntimeWrite),
        (STAGING, Access::RuntimeWrite),
        (settings, Access::PayloadRead),
        (config.workspace, Access::PayloadWrite),
    ];
    let window = config.watched.iter().map(|bank| {
        let span = Span::new(WATCH_WINDOW + bank.guest, bank.host.size);
        (span, Access::PayloadRead)
    });
    let page_of = |address: u64| Span::new(address - address % PAGE, PAGE);
    let release = config.release().into_iter().flat_map(|release| {
        [
            (
                Span::new(release.buffer, CHUNK as u64),
                Access::RuntimeWrite,
            ),
            (page_of(release.card), Access::Device),
            (page_of(release.fuses), Access::Device),
        ]
    });
    own.into_iter()
        .chain(window)
        .chain(release)
        .try_for_each(|(span, access)| tables.map(span, access))
        .ok_or(Error::Unmappable)
}

/// Hands the payload's memory to the payload with a checked `header`, or else back to the runtime.
/// The caller invalidates the TLB.
pub fn map_payload(tables: &mut Tables, header: Option<&PayloadHeader>) {
    let Some(header) = header else {
        return tables.change(PAYLOAD, Some(Access::RuntimeWrite));
    };
    tables.change(
        between(PAYLOAD.start, header.code),
        Some(Access::PayloadRead),
    );
    tables.change(between(header.code, header.data), Some(Access::PayloadCode));
    tables.change(between(header.data, header.end), Some(Access::PayloadWrite));
    tables.change(between(header.end, PAYLOAD_STACK.start), None);
    tables.change(PAYLOAD_STACK, Some(Access::PayloadWrite));
}

fn between(start: u64, end: u64) -> Span {
    Span::new(start, end - start)
}

/// What the payload is told.
pub fn environment(config: &Config) -> Environment {
    let bank = |index: usize| config.watched.get(index).map(|bank| bank.guest_span());
    Environment {
        settings: config.settings,
        workspace: config.workspace,
        watched: core::array::from_fn(|index| bank(index).unwrap_or(Span::new(0, 0))),
        cores: config.watched_cores,
    }
}

fn check_config(config: &Config) -> Option<()> {
    let spare = Span::new(SETTINGS, RAM + MAX_MEMORY - SETTINGS);
    let window = Span::new(0, ADDRESS_LIMIT - WATCH_WINDOW);
    let mut banks = config.watched.iter();
    ((config.magic, config.version) == (MAGIC, VERSION)
        && matches!(config.gic_version, 2 | 3)
        && config.settings.start == SETTINGS
        && spare.contains(config.settings)
        && spare.contains(config.workspace)
        && (config.release()).is_none_or(|it| spare.contains(Span::new(it.buffer, CHUNK as u64)))
        && banks.all(|bank| window.contains(bank.guest_span())))
    .then_some(())
}

#[cfg(test)]
mod tests {
    use bartizan_abi::image::{Domain, Mapping};
    use bartizan_abi::monitor::{PAYLOAD_MAGIC, PAYLOAD_VERSION};
    use zerocopy::IntoBytes;

    use super::*;

    const SECTIONS: Sections = Sections {
        rodata: RAM + 0x1_0000,
        data: RAM + 0x1_2000,
        guard: RAM + 0x4_0000,
        stack_top: RAM + 0x6_1000,
    };
    const HEADER: PayloadHeader = PayloadHeader {
        magic: PAYLOAD_MAGIC,
        version: PAYLOAD_VERSION,
        code: PAYLOAD.start + PAGE,
        entry: PAYLOAD.start + PAGE + 8,
        data: PAYLOAD.start + 2 * PAGE,
        end: PAYLOAD.start + 3 * PAGE,
        name: [0; _],
        reference_format: 1,
    };

    /// As many banks as there can be, each with ends that need tables of their own.
    fn config() -> Config {
        let mut banks = Domain::empty().ram;
        for bank in 0..4 {
            let host = Span::new((bank << 32) + PAGE, 3 << 30);
            let guest = host.start;
            banks.push(Mapping { guest, host }).unwrap();
        }
        Config {
            gic_version: 2,
            watched: banks,
            ..Config::new((2 << 20) + 100, 30 << 20).unwrap()
        }
    }

    fn mapped(config: &Config, header: &PayloadHeader) -> Result<Box<Tables>, Error> {
        let mut tables = Box::new(Tables::empty());
        map(&mut tables, &SECTIONS, config)?;
        map_payload(&mut tables, Some(header));
        Ok(tables)
    }

    #[test]
    fn each_page_allows_only_what_its_job_needs() {
        let config = config();
        let tables = mapped(&config, &HEADER).unwrap();
        for page in (RAM..RAM + config.memory() + PAGE).step_by(PAGE as usize) {
            let expected = [
                (SECTIONS.rodata, Some("r-x/---")),
                (SECTIONS.data, Some("r--/---")),
                (SECTIONS.guard, Some("rw-/---")),
                (SECTIONS.guard + PAGE, None),
                (SECTIONS.stack_top, Some("rw-/---")),
                (CONFIG.start, None),
                (CONFIG.end(), Some("rw-/---")),
                (HEADER.code, Some("r--/r--")),
                (HEADER.data, Some("r--/r-x")),
                (HEADER.end, Some("rw-/rw-")),
                (PAYLOAD_STACK.start, None),
                (STAGING.start, Some("rw-/rw-")),
                (SETTINGS, Some("rw-/---")),
                (config.workspace.start, Some("r--/r--")),
                (config.workspace.end(), Some("rw-/rw-")),
                (u64::MAX, None),
            ];
            let (_, rights) = expected.into_iter().find(|(end, _)| page < *end).unwrap();
            assert_eq!(tables.rights(page).as_deref(), rights, "{page:#x}");
        }
        for device in [UART, GIC.start] {
            assert_eq!(tables.rights(device).as_deref(), Some("rw-/---"));
        }
    }

    #[test]
    fn the_window_is_read_only_and_ends_with_each_bank() {
        let config = config();
        let tables = mapped(&config, &HEADER).unwrap();
        for bank in config.watched.iter().map(Mapping::guest_span) {
            let rights = |address| tables.rights(WATCH_WINDOW + address);
            for inside in [bank.start, bank.start + (1 << 30), bank.end() - 1] {
                assert_eq!(rights(inside).as_deref(), Some("r--/r--"));
            }
            assert_eq!((rights(bank.start - 1), rights(bank.end())), (None, None));
        }
    }

    #[test]
    fn a_payload_that_has_gone_keeps_no_page() {
        let mut tables = mapped(&config(), &HEADER).unwrap();
        map_payload(&mut tables, None);
        for page in (PAYLOAD.start..PAYLOAD.end()).step_by(PAGE as usize) {
            assert_eq!(tables.rights(page).as_deref(), Some("rw-/---"));
        }
    }

    #[test]
    fn a_configuration_that_makes_no_sense_is_refused() {
        type Spoiler = fn(&mut Config);
        let cases: [(Spoiler, Error); 5] = [
            (|config| config.version += 1, Error::Config),
            (|config| config.gic_version = 4, Error::Config),
            (|config| config.settings.size = u64::MAX, Error::Config),
            (|config| config.workspace = CONFIG, Error::Config),
            (|config| config.workspace.start -= PAGE, Error::Unmappable),
        ];
        for (number, (spoil, error)) in cases.into_iter().enumerate() {
            let mut config = config();
            spoil(&mut config);
            assert_eq!(mapped(&config, &HEADER).err(), Some(error), "case {number}");
        }
    }

    #[test]
    fn a_header_that_makes_no_sense_is_refused() {
        let spoilers: [fn(&mut PayloadHeader); 5] = [
            |header| header.version += 1,
            |header| header.code = CONFIG.start,
            |header| header.entry = RUNTIME.start,
            |header| header.end = PAYLOAD_STACK.start,
            |header| header.data += 4,
        ];
        assert!(PayloadHeader::of(HEADER.as_bytes()).is_some());
        for (number, spoil) in spoilers.into_iter().enumerate() {
            let mut header = HEADER;
            spoil(&mut header);
            assert!(
                PayloadHeader::of(header.as_bytes()).is_none(),
                "case {number}"
            );
        }
        let too_long = [HEADER.as_bytes(), &[0; 3 * PAGE as usize]].concat();
        assert!(PayloadHeader::of(&too_long).is_none());
    }
}
