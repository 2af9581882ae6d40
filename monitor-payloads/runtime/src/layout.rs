//! Who may do what to each part of the monitor domain.
//!
//! Nothing is both writable and executable, and the payload can reach nothing of the runtime's.

use core::fmt;

use bartizan_abi::image::{ADDRESS_LIMIT, PAGE, Span};
use bartizan_abi::machine::{GIC_DISTRIBUTOR, RAM, UART, WATCH_WINDOW};
use bartizan_abi::monitor::{
    CONFIG, Config, Environment, MAGIC, MAX_MEMORY, PAYLOAD, PAYLOAD_MAGIC, PAYLOAD_VERSION,
    PayloadHeader, RUNTIME, SETTINGS, VERSION,
};

use crate::tables::{Access, Tables};

/// The payload's stack. The page below it is never mapped.
pub const PAYLOAD_STACK: Span = Span::new(PAYLOAD.end() - (64 << 10), 64 << 10);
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
    /// The payload is of another version, or its header makes no sense.
    Payload,
    /// Two ranges overlap, or one is not whole pages.
    Unmappable,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Config => "the configuration was not packed for this runtime",
            Self::Payload => "the payload was not built for this runtime",
            Self::Unmappable => "the domain's memory cannot be mapped",
        })
    }
}

/// Checks the configuration and the payload's header, and maps the domain.
pub fn map(
    tables: &mut Tables,
    runtime: &Sections,
    config: &Config,
    payload: &PayloadHeader,
) -> Result<(), Error> {
    check_config(config).ok_or(Error::Config)?;
    check_payload(payload).ok_or(Error::Payload)?;

    let between = |start: u64, end: u64| Span::new(start, end - start);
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
        (between(PAYLOAD.start, payload.code), Access::PayloadRead),
        (between(payload.code, payload.data), Access::PayloadCode),
        (between(payload.data, payload.end), Access::PayloadWrite),
        (PAYLOAD_STACK, Access::PayloadWrite),
        (settings, Access::PayloadRead),
        (config.workspace, Access::PayloadWrite),
    ];
    let window = config.watched.iter().map(|bank| {
        let span = Span::new(WATCH_WINDOW + bank.guest, bank.host.size);
        (span, Access::PayloadRead)
    });
    own.into_iter()
        .chain(window)
        .try_for_each(|(span, access)| tables.map(span, access))
        .ok_or(Error::Unmappable)
}

/// What the payload is told.
pub fn environment(config: &Config) -> Environment {
    let bank = |index: usize| config.watched.get(index).map(|bank| bank.guest_span());
    Environment {
        settings: config.settings,
        workspace: config.workspace,
        watched: core::array::from_fn(|index| bank(index).unwrap_or(Span::new(0, 0))),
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
        && banks.all(|bank| window.contains(bank.guest_span())))
    .then_some(())
}

fn check_payload(header: &PayloadHeader) -> Option<()> {
    let guard = PAYLOAD_STACK.start - PAGE;
    ((header.magic, header.version) == (PAYLOAD_MAGIC, PAYLOAD_VERSION)
        && [
            PAYLOAD.start + PAGE,
            header.code,
            header.data,
            header.end,
            guard,
        ]
        .is_sorted()
        && (header.code..header.data).contains(&header.entry))
    .then_some(())
}

#[cfg(test)]
mod tests {
    use bartizan_abi::image::{Domain, Mapping};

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
    };

    /// As many banks as there can be, each with ends that need tables of their own.
    fn config() -> Config {
        let mut banks = Domain::empty().ram;
        for bank in 0..4 {
            let host = Span::new((bank << 32) + PAGE, 3 << 30);
            let guest = host.start;
            banks.push(Mapping { guest, host }).unwrap();
        }
        Config::new(2, 500, banks, (2 << 20) + 100, 30 << 20).unwrap()
    }

    fn mapped(config: &Config, header: &PayloadHeader) -> Result<Box<Tables>, Error> {
        let mut tables = Box::new(Tables::empty());
        map(&mut tables, &SECTIONS, config, header).map(|()| tables)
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
                (SETTINGS, Some("rw-/rw-")),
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
    fn an_image_that_makes_no_sense_is_refused() {
        type Spoiler = fn(&mut Config, &mut PayloadHeader);
        let cases: [(Spoiler, Error); 10] = [
            (|config, _| config.version += 1, Error::Config),
            (|config, _| config.gic_version = 4, Error::Config),
            (|config, _| config.settings.size = u64::MAX, Error::Config),
            (|config, _| config.workspace = CONFIG, Error::Config),
            (
                |config, _| config.workspace.start -= PAGE,
                Error::Unmappable,
            ),
            (|_, header| header.version += 1, Error::Payload),
            (|_, header| header.code = CONFIG.start, Error::Payload),
            (|_, header| header.entry = RUNTIME.start, Error::Payload),
            (|_, header| header.end = PAYLOAD_STACK.start, Error::Payload),
            (|_, header| header.data += 4, Error::Unmappable),
        ];
        for (number, (spoil, error)) in cases.into_iter().enumerate() {
            let (mut config, mut header) = (config(), HEADER);
            spoil(&mut config, &mut header);
            assert_eq!(mapped(&config, &header).err(), Some(error), "case {number}");
        }
    }
}
