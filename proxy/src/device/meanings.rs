//! What the cause of a quarantine means, for an operator who does not work on kernels.
//!
//! A cause is stored as its text, so that is what is matched.

use bartizan_abi::wire::Source;

const ROOTKIT: &str = "The running Linux kernel is no longer the one that booted. That is what a rootkit does, \
    and sometimes what failing memory does. Treat the device and its secrets as compromised: restart it from \
    its boot image, and find out how root was gained.";
const HIDDEN: &str = "Something that is running has been taken out of the kernel's own records, so that tools \
    on the device do not show it. Nothing harmless does that. Treat the device and its secrets as compromised.";
const TRACING: &str = "Somebody has hooked into the kernel with one of its debugging tools, which this system \
    forbids. Ask whether an engineer was working on it. If not, treat the device as compromised.";
const MODULE: &str = "The kernel has loaded a driver that the release does not know or allow. It may be a new \
    driver that somebody forgot to list, or an attacker's.";
const HARDWARE: &str = "Linux or one of its devices tried to reach hardware or memory that it does not own, \
    and was stopped. A faulty driver or a diagnostic tool can do that, and so can an attack.";
const MONITOR: &str = "The monitor's own check has crashed or hung, so nothing vouches for Linux. That is more \
    likely a fault than an attack. Update the payload, or cycle the power.";
const UNWATCHED: &str = "Linux has interfered with the way in which it is watched. A script that starts or stops \
    the agent by hand can do that, and so can an attacker who has root.";

const FINDINGS: [(&[Source], &str); 9] = [
    (
        &[
            Source::KERNEL_CODE,
            Source::KERNEL_DATA,
            Source::KERNEL_MAPPING,
            Source::CORE_REGISTER,
            Source::MODULE_CODE,
            Source::MODULE_DATA,
            Source::UNKNOWN_CODE,
        ],
        ROOTKIT,
    ),
    (&[Source::HIDDEN_MODULE, Source::HIDDEN_PROCESS], HIDDEN),
    (
        &[
            Source::CODE_WRITE,
            Source::FUNCTION_TRACING,
            Source::KPROBE,
            Source::BPF,
        ],
        TRACING,
    ),
    (&[Source::MODULE_LOADED, Source::UNKNOWN_MODULE], MODULE),
    (&[Source::FAULT, Source::DMA, Source::FILTER], HARDWARE),
    (&[Source::PAYLOAD, Source::HUNG], MONITOR),
    (&[Source::SECOND_REFERENCE, Source::MEASURER], UNWATCHED),
    (
        &[Source::DENIAL],
        "A domain tried something that the device's policy forbids, and was stopped. The events say what.",
    ),
    (
        &[Source::PAGER],
        "Part of a protected program was changed while it lay in ordinary memory. That is tampering, or \
         failing memory. The changed part never ran.",
    ),
];

/// By a part of the proxy's own words. The first that matches counts.
const OTHERS: [(&str, &str); 8] = [
    (
        "by an operator",
        "An operator ordered this. The device itself need not have found anything.",
    ),
    (
        "a new boot followed",
        "The device lost power or was reset, and cannot show that it was clean before that. After a known \
         power cut, release it. A signed release keeps that proof on its card, and needs no operator.",
    ),
    (
        "a clone",
        "Two machines answer with this device's key, so its card or its identity has been copied. Give it a \
         new identity with `bartizan key rotate`.",
    ),
    (
        "bad reply",
        "Messages between the monitor and the proxy were altered on their way. They pass through Linux, so \
         suspect that first, and then the network.",
    ),
    (
        "the monitor refused the release",
        "The device's policy does not let its monitor restart Linux. Release it without a restart.",
    ),
    (
        "attestation failed: the list has overflowed",
        "The device has run more programs than it can list, so the later ones are unknown. Cycle its power, \
         and give its system a longer list.",
    ),
    (
        "attestation failed",
        "The device has booted an image or run a program that the proxy was not told to expect. If that is \
         yours, add it to the reference values or the allow-list. If not, treat the device as compromised.",
    ),
    (
        "",
        "The device's monitor has reported this. Its payload's author knows what it means.",
    ),
];

pub fn of(cause: &str) -> &'static str {
    let names = |sources: &[Source]| {
        sources
            .iter()
            .any(|it| cause.starts_with(&format!("{it},")))
    };
    let finding = FINDINGS.iter().find(|(sources, _)| names(sources));
    let other = || OTHERS.iter().find(|(start, _)| cause.starts_with(start));
    (finding.map(|it| it.1))
        .or_else(|| Some(other()?.1))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use bartizan_abi::wire::Finding;
    use bartizan_attestation::Failure;

    use super::*;
    use crate::device::QuarantineReason;

    #[test]
    fn every_cause_that_has_words_of_its_own_has_a_meaning_of_its_own() {
        let unknown = of("something else");
        for source in (0..64).map(Source) {
            let cause = Finding::new(source, 1).to_string();
            assert_eq!(
                of(&cause) == unknown,
                cause.starts_with("finding from source"),
                "{cause}"
            );
        }
        let reasons = [
            QuarantineReason::Ordered("kernel code changed, they say".into()),
            QuarantineReason::UncleanBoot,
            QuarantineReason::Clone,
            QuarantineReason::Forged,
            QuarantineReason::ReleaseRefused,
            QuarantineReason::Attestation(Failure::Overflow(1)),
            QuarantineReason::EarlierProgram(String::new()),
        ];
        for (reason, (_, meaning)) in reasons.iter().zip(OTHERS) {
            assert_eq!(of(&reason.to_string()), meaning);
        }
    }
}
