//! Linux's command line: the words that Bartizan puts first, and those that a monitor would take
//! for tampering.
//!
//! The rules hold for every Linux from 5.10 on. A line is refused if any of them would act on it,
//! so `check` needs no kernel, and a system file that passes still does after its kernel is
//! renewed.

mod parse;

use bartizan_abi::integrity::{Check, Feature, Permission};
use bartizan_kernel_map::Rules;

use self::parse::{Parameter, early_words, parameters};
use crate::error::{Error, Result, error, every};
use crate::model::{Domain, Guest, Monitor, monitors};

/// Goes before the system file's `cmdline`, which can therefore override it.
const DEFAULTS: &str = "console=ttyAMA0 quiet panic=-1";

/// Resuming writes an old kernel over the one in the baseline, which no monitor can tell from
/// tampering. No later word turns hibernation on again, and a `--` or an open quote hides only what
/// follows it. This does what `nohibernate` does; but a kernel that is built without hibernation
/// would give that word to init as an argument.
const NO_HIBERNATION: &str = "hibernate=no";

/// The tracers that hook every function. The latency tracers do so too, unless told otherwise.
const FUNCTION_TRACERS: [&str; 2] = ["function", "function_graph"];
const LATENCY_TRACERS: [&str; 6] = [
    "irqsoff",
    "preemptoff",
    "preemptirqsoff",
    "wakeup",
    "wakeup_rt",
    "wakeup_dl",
];

/// What goes into `/chosen/bootargs` for `guest`, whose console is at the address `uart`.
pub(super) fn bootargs(guest: &Guest, uart: u64, is_watched: bool, measures: bool) -> String {
    let own = guest.cmdline.as_str();
    if !guest.kernel.is_linux() {
        return own.to_owned();
    }
    let mut words = vec![DEFAULTS.to_owned()];
    // Without this, a panic before the console's driver prints nothing. Linux heeds only the first
    // `earlycon`, and starts one that has no address only after it has set up its memory.
    if !has(own, "earlycon") {
        words.push(format!("earlycon=pl011,{uart:#x}"));
    }
    if is_watched {
        words.push(NO_HIBERNATION.to_owned());
    }
    // The measurer has IMA hash for it, and a kernel's own default may be SHA-1.
    if measures {
        words.push("ima_hash=sha256".to_owned());
    }
    format!("{} {own}", words.join(" ")).trim_end().to_owned()
}

/// Refuses each command line with which `kernel-integrity` would quarantine a healthy Linux.
pub(crate) fn check(domains: &[Domain]) -> Result<()> {
    let check_watched = |(domain, monitor): (&Domain, &Monitor)| {
        let watched = &domains[monitor.watch];
        match watched.guest() {
            Some(guest) if guest.kernel.is_linux() && monitor.own_payload().is_none() => {
                let context = format!(
                    "monitor `{}` would quarantine `{}`",
                    domain.name, watched.name
                );
                conflicts(&guest.cmdline, &monitor.rules)
                    .map_err(|error| error.context(context).at(&guest.cmdline.place))
            }
            _ => Ok(()),
        }
    };
    every(monitors(domains).map(check_watched)).map(drop)
}

/// Refuses the words of `line` that do what `rules` forbid.
fn conflicts(line: &str, rules: &Rules) -> Result<()> {
    let parameters = parameters(line);
    let forbids = |feature: Feature| rules.permissions[feature as usize] == Permission::Forbid;
    let forbidden = |word: &Parameter, does: &str, key: &str| {
        error!("`{word}` {does}, which `{key}` forbids").help(format!(
            r#"take it out, or give the monitor {key} = "report""#
        ))
    };
    let mut errors = Vec::new();

    errors.extend(unprotects(line, &parameters));
    if forbids(Feature::FunctionTracing) {
        let tracers = tracers(&parameters);
        errors.extend(tracers.map(|word| forbidden(word, "traces functions", "function_tracing")));
    }
    if forbids(Feature::Kprobes) {
        let probes = last(&parameters, "kprobe_event").filter(|word| !word.text().is_empty());
        errors.extend(probes.map(|word| forbidden(word, "sets a kprobe", "kprobes")));
    }
    if !rules.skipped.contains(&Check::Registers) {
        let reserves = |word: &&Parameter| !word.text().trim_matches(['0', 'M', 'K']).is_empty();
        errors.extend(
            last(&parameters, "crashkernel")
                .filter(reserves)
                .map(|word| {
                    error!(
                        "`{word}` is for kdump, whose second kernel is a finding after any panic"
                    )
                    .help("take it out; the monitor reports a panic's own line to the proxy")
                }),
        );
    }
    if !errors.is_empty() {
        return Err(Error::from_iter(errors));
    }
    Ok(())
}

/// The value that Linux takes from `line` for the parameter called `name`.
pub(crate) fn value(line: &str, name: &str) -> Option<String> {
    last(&parameters(line), name).map(|word| word.text().to_owned())
}

/// Whether `line` has the parameter called `name`, with a value or without.
pub(crate) fn has(line: &str, name: &str) -> bool {
    parameters(line).iter().any(|word| word.is(name))
}

/// The last parameter called `name` that has a value, which is the one that Linux keeps.
fn last<'a>(parameters: &'a [Parameter], name: &str) -> Option<&'a Parameter> {
    (parameters.iter()).rfind(|word| word.is(name) && word.value.is_some())
}

/// Refuses whatever leaves the kernel's code and constants writable.
fn unprotects(line: &str, parameters: &[Parameter]) -> Option<Error> {
    // Before 6.1 the value is any boolean. Only `on` means on in every version.
    let is_off = |word: &Parameter| {
        boolean(word.text()) == Some(false) && !["full", "noalias"].contains(&word.text())
    };
    let settings = parameters.iter().rev().filter(|word| word.is("rodata"));
    let setting = (settings.take_while(|word| word.text() != "on")).find(|word| is_off(word));

    // From 6.9 the kernel maps its code before it parses the line, after a look of its own.
    let is_early_off = |word: &String| {
        let number = word.strip_prefix("arm64_sw.rodataoff=");
        let is_zero = |number: &str| number.trim_start_matches(['0', 'x', 'X']).is_empty();
        word == "rodata=off" || number.is_some_and(|number| !is_zero(number))
    };
    let (word, help) = match (setting, early_words(line).find(is_early_off)) {
        (Some(word), _) => (word.to_string(), "take it out"),
        (None, Some(word)) => (
            word,
            "take it out: from 6.9, Linux heeds it even between quotes or before `rodata=on`",
        ),
        (None, None) => return None,
    };
    Some(error!("`{word}` leaves the kernel's code writable, which is a finding").help(help))
}

/// The parameters that have Linux hook its own functions.
fn tracers(parameters: &[Parameter]) -> impl Iterator<Item = &Parameter> {
    let options = last(parameters, "trace_options").map_or("", Parameter::text);
    let option = (options.rsplit(',')).find(|option| option.ends_with("function-trace"));
    let latency_hooks = option != Some("nofunction-trace");
    let tracer = last(parameters, "ftrace").filter(|word| {
        FUNCTION_TRACERS.contains(&word.text())
            || latency_hooks && LATENCY_TRACERS.contains(&word.text())
    });

    // Linux matches only the start of this name, so `stacktrace_filter=` turns it on too.
    let stack = (parameters.iter()).find(|word| word.name.starts_with("stacktrace"));
    let is_sysctl =
        |word: &&Parameter| word.name.replace('/', ".") == "sysctl.kernel.stack_tracer_enabled";
    let sysctl = (parameters.iter().rfind(is_sysctl))
        .filter(|word| !word.text().trim_start_matches('0').is_empty());

    // A module's boolean is on if it has no value.
    let pstore = (parameters
        .iter()
        .rfind(|word| word.is("pstore.record_ftrace")))
    .filter(|word| word.value.is_none() || boolean(word.text()) == Some(true));
    [tracer, stack, sysctl, pstore].into_iter().flatten()
}

/// As Linux's `kstrtobool`, which reads no more than two letters.
fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_bytes() {
        [b'y' | b't' | b'e' | b'1', ..] | [b'o', b'n', ..] => Some(true),
        [b'n' | b'f' | b'd' | b'0', ..] | [b'o', b'f', ..] => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
