//! Reads what a `[domain.NAME]` says about its failures and its neighbours' hold on it.

use std::ops::RangeInclusive;
use std::time::Duration;

use bartizan_abi::image::Supervision;

use super::document::{Entry, Table};
use crate::error::{Result, all, error};
use crate::model::{Care, Domain, Role};

pub(super) const KEYS: &[&str] = &[
    "on_fault",
    "stray_access",
    "watchdog",
    "watchdog_boot",
    "max_restarts",
    "restart_delay",
    "restartable",
    "doorbell_share",
];

const SECOND: u32 = 1000;
const MINUTE: u32 = 60 * SECOND;
/// The service core looks at a watchdog once in each period, and a scheduled monitor can delay that by 4 ms.
const SHORTEST_WATCHDOG: u32 = 10;
/// Linux's driver counts in seconds, and its kernel feeds twice in each period.
const SHORTEST_FOR_LINUX: u32 = SECOND;
const LINUX_BOOT: u32 = 2 * MINUTE;
const RESTARTS: u32 = 10;
const DELAY: u32 = 100;
const LONGEST_DELAY: u32 = 30 * SECOND;
/// An eighth.
const SIGNAL_SHARE: u32 = 8;

/// What a monitor has, and a domain until its table has been read.
pub(crate) const UNCARED_FOR: Care = Care {
    restarts: false,
    aborts: false,
    is_restartable: false,
    signal_share: SIGNAL_SHARE,
    supervision: Supervision {
        watchdog_ms: 0,
        boot_ms: 0,
        max_restarts: RESTARTS,
        delay_ms: DELAY,
        max_delay_ms: LONGEST_DELAY,
        stable_ms: MINUTE,
    },
};

/// Reads those [`KEYS`] for `domain`, whose other keys have been read.
pub(super) fn care(table: &Table<'_>, domain: &Domain) -> Result<Care> {
    let is_base = domain.role == Role::Base;
    let restarts = table.optional("on_fault", |it| {
        it.choice(&[("stop", false), ("restart", true)])
    });
    let restarts = restarts.map(|chosen| chosen.unwrap_or(is_base));
    let aborts = table.optional("stray_access", |it| {
        it.choice(&[("fault", false), ("abort", true)])
    });
    let only_if_restarts = |entry: &Entry<'_>| match restarts {
        Ok(false) => Err(error!(
            "`{}` has no effect, since `{}` stops on a fault",
            entry.key, domain.name
        )
        .help(r#"add on_fault = "restart""#)),
        _ => Ok(()),
    };
    let most = table.optional("max_restarts", |it| {
        only_if_restarts(it).and_then(|()| max_restarts(it))
    });
    let delay = table.optional("restart_delay", |it| {
        only_if_restarts(it).and_then(|()| time(it, 0..=60 * MINUTE))
    });
    let is_restartable = table.optional("restartable", |entry| match domain.cores.len() {
        _ if is_base => Err(error!(
            "`restartable` is not for the base, which can always reboot"
        )),
        0 => Err(error!(
            "`restartable` is not for a sandbox, which the base can always restart"
        )),
        _ => entry.boolean(),
    });
    let share = table.optional("doorbell_share", share);
    let watchdog = watchdog(table, domain);
    all!(
        restarts,
        aborts,
        most,
        delay,
        is_restartable,
        share,
        watchdog
    );

    let (watchdog_ms, boot_ms) = watchdog;
    let delay_ms = delay.unwrap_or(DELAY);
    Ok(Care {
        restarts,
        aborts: aborts.unwrap_or(false),
        is_restartable: is_restartable.unwrap_or(false),
        signal_share: share.unwrap_or(SIGNAL_SHARE),
        supervision: Supervision {
            watchdog_ms,
            boot_ms,
            // Without its base a device cannot be reached, so giving that up helps nobody.
            max_restarts: most.unwrap_or(if is_base { u32::MAX } else { RESTARTS }),
            delay_ms,
            max_delay_ms: LONGEST_DELAY.max(delay_ms),
            // A boot that hangs at once still lasts until its watchdog expires.
            stable_ms: MINUTE + boot_ms,
        },
    })
}

/// Refuses what would keep a domain's strays from its monitor.
pub(super) fn check_watched(domains: &[Domain]) -> Result<()> {
    for monitor in domains {
        let watched = monitor.monitor().map(|settings| &domains[settings.watch]);
        if let Some(watched) = watched.filter(|watched| watched.care.aborts) {
            let name = &watched.name;
            return Err(error!(
                "`{name}` is watched, so it cannot take a stray access as an abort"
            )
            .at(&watched.place)
            .help("remove its `stray_access`: to its monitor such an access is a finding"));
        }
    }
    Ok(())
}

/// The period and the time to boot, or zeros.
fn watchdog(table: &Table<'_>, domain: &Domain) -> Result<(u32, u32)> {
    let period = table.optional("watchdog", |entry| match domain.cores.len() {
        _ if entry.is_false() => Ok(0),
        0 => Err(
            error!("the sandbox `{}` cannot have a watchdog", domain.name)
                .help("it stands still while it has no core: give it `cores` of its own"),
        ),
        _ if domain.is_linux() => time(entry, SHORTEST_FOR_LINUX..=60 * MINUTE)
            .map_err(|error| error.help("Linux's driver counts in seconds")),
        _ => time(entry, SHORTEST_WATCHDOG..=60 * MINUTE),
    })?;
    let period = period.unwrap_or(0);
    let boot = table.optional("watchdog_boot", |entry| match period {
        0 => Err(error!("`watchdog_boot` needs a `watchdog`")
            .help(r#"add a line such as watchdog = "500ms""#)),
        _ => time(entry, period..=60 * MINUTE),
    })?;
    let usual = if period != 0 && domain.is_linux() {
        LINUX_BOOT.max(period)
    } else {
        period
    };
    Ok((period, boot.unwrap_or(usual)))
}

/// Whole milliseconds.
fn time(entry: &Entry<'_>, range: RangeInclusive<u32>) -> Result<u32> {
    let time = entry.duration()?;
    let whole = u32::try_from(time.as_millis())
        .ok()
        .filter(|ms| range.contains(ms));
    whole
        .filter(|&ms| Duration::from_millis(ms.into()) == time)
        .ok_or_else(|| {
            let [least, most] = [*range.start(), range.end() / MINUTE];
            error!(
                "`{}` has to be whole milliseconds, from {least}ms to {most}min",
                entry.key
            )
        })
}

fn max_restarts(entry: &Entry<'_>) -> Result<u32> {
    if entry.choice(&[("unlimited", ())]).is_ok() {
        return Ok(u32::MAX);
    }
    let count = entry
        .integer()
        .ok()
        .filter(|count| (1..=1_000_000).contains(count));
    let count = count.ok_or_else(|| {
        error!(r#"`max_restarts` needs a number from 1 to 1000000, or "unlimited""#)
    });
    Ok(count? as u32)
}

/// One part in how many. It is rounded so that the share is never more than was asked for.
fn share(entry: &Entry<'_>) -> Result<u32> {
    let text = entry.text().unwrap_or_default().trim().strip_suffix('%');
    let percent = text.and_then(|number| number.trim().parse::<f64>().ok());
    match percent.filter(|percent| (1.0..=50.0).contains(percent)) {
        Some(percent) => Ok((100.0 / percent).ceil() as u32),
        None => Err(
            error!(r#"`doorbell_share` needs a share from "1%" to "50%""#)
                .help(r#"write it like "12.5%""#),
        ),
    }
}
