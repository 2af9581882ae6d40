//! Each guarded action, denied by a policy that lacks just its permission and then allowed.

use anyhow::Context;
use bartizan_abi::call::{self, Error};
use bartizan_abi::channel::RING;
use bartizan_abi::control::operation::{DOWNLOAD, LEND, RECLAIM, RESTART, STATUS, SWITCH};
use bartizan_abi::machine::{DOORBELL_INTID, GIC_DISTRIBUTOR, RAM, WATCH_WINDOW};
use bartizan_abi::measure;
use bartizan_abi::policy::{self, Outcome};
use bartizan_harness::Result;
use bartizan_pack::Policy;

use crate::rig::{A, B, Rig, SPARE_CORE, denial};

const DENIED: i64 = Error::Denied as i64;
const REFUSED: &str = "Refused(Denied)";
const REVOKED: &str = "that the policy denies";
const CLOCK: u64 = 0x0901_0000;
const BUFFER: u64 = RAM + (3 << 20);

fn request(operation: u16, domain: u32) -> String {
    format!("policy request {operation} {domain} {SPARE_CORE}")
}

fn call(function: u32, x1: u64, x2: u64) -> String {
    format!("policy call {function} {x1} {x2} 0")
}

#[test]
fn each_action_needs_its_own_permission() -> Result<()> {
    let rig = &mut Rig::start(2, &[])?;
    notifying(rig)?;
    let denied = "returned -3";
    let again = "returned -4";
    // Each is allowed in turn, so the core goes to `a`, to `b`, back to `a`, and home.
    let requests = [
        ("base_t a_t:domain status", request(STATUS, A)),
        ("base_t a_t:domain load", request(DOWNLOAD, A)),
        ("base_t a_t:domain restart", request(RESTART, A)),
        ("base_t a_t:domain start", request(LEND, A)),
        ("base_t b_t:core switch", request(SWITCH, B)),
        ("base_t b_t:core reclaim", request(SWITCH, A)),
        ("base_t a_t:core reclaim", request(RECLAIM, A)),
        ("base_t b_t:core lend", request(LEND, B)),
        (
            "base_t hypervisor_t:security status",
            request(policy::operation::STATUS, 0),
        ),
    ];
    let requests = requests.map(|(rule, command)| (rule, command, REFUSED, "Ok(())"));
    let others = [
        (
            "base_t hypervisor_t:measurement extend",
            request(measure::EXTEND, 0),
            REFUSED,
            "Refused(Malformed)",
        ),
        (
            "monitor_t hypervisor_t:measurement quote",
            call(measure::READ_LIST, BUFFER, 8),
            denied,
            "returned 8",
        ),
        (
            "monitor_t a_t:console use",
            call(call::WATCH_CONSOLE, BUFFER, 0),
            denied,
            "returned 0",
        ),
        (
            "peer_t link_channel_t:channel ring",
            call(call::CHANNEL_RING, 0, 0),
            denied,
            "returned 0",
        ),
        (
            "monitor_t a_t:domain status",
            call(call::TAKE_ALARM, 0, 0),
            denied,
            again,
        ),
        (
            "monitor_t a_t:core inspect",
            call(call::WATCH_REGISTERS, 0, BUFFER),
            denied,
            "returned ",
        ),
        (
            "monitor_t a_t:memory protect",
            call(call::ENFORCE, 0, 0),
            denied,
            "returned -2",
        ),
        (
            "monitor_t hypervisor_t:payload load",
            call(measure::ADMIT_PAYLOAD, BUFFER, 0),
            denied,
            "returned 0",
        ),
        (
            "monitor_t a_t:domain message",
            call(call::MAILBOX_RECEIVE, BUFFER, 64),
            denied,
            again,
        ),
        (
            "monitor_t hypervisor_t:security read_audit",
            call(policy::TAKE_AUDIT, BUFFER, 0),
            denied,
            "returned ",
        ),
        (
            "peer_t hypervisor_t:door decide",
            "policy resolve guard_t gate_t door open".into(),
            REFUSED,
            "question",
        ),
        (
            "peer_t rtc_device_t:device map",
            format!("touch read {CLOCK}"),
            REVOKED,
            "survived",
        ),
        (
            "peer_t link_channel_t:channel use",
            "touch read 0x80000000".into(),
            REVOKED,
            "survived",
        ),
        (
            "monitor_t a_t:domain restart",
            call(call::RELEASE, 1, 0),
            denied,
            "returned 0",
        ),
    ];
    for (rule, command, refusal, success) in requests.into_iter().chain(others) {
        let domain = rule.split("_t").next().context("it has a source")?;
        rig.withhold(&[rule])?;
        let said = rig.run(domain, &command)?;
        assert!(said.contains(refusal), "without `{rule}`: {said}");
        rig.wait_for_denial(rule)?;
        rig.withhold(&[])?;
        let said = rig.run(domain, &command)?;
        assert!(
            said.contains(success) && !said.contains(refusal),
            "with `{rule}`: {said}"
        );
    }

    // There is no way back from these two.
    let window = format!("touch read {}", WATCH_WINDOW + RAM);
    assert!(rig.run("monitor", &window)?.contains("survived"));
    rig.withhold(&[
        "monitor_t hypervisor_t:security load_policy",
        "monitor_t a_t:memory read",
    ])?;
    let generous = Policy::parse(&rig.generous, "generous")?;
    assert_eq!(rig.offer("monitor", generous.bytes(), u64::MAX)?, DENIED);
    assert!(rig.run("monitor", &window)?.contains(REVOKED));
    Ok(())
}

/// Restarting `a` rings its monitor, whose doorbell then stays pending.
fn notifying(rig: &mut Rig) -> Result<()> {
    let pending = GIC_DISTRIBUTOR + 0x200 + u64::from(DOORBELL_INTID / 32) * 4;
    for (withheld, bits) in [
        (&["a_t monitor_t:domain notify"][..], 0),
        (&[], 1 << (DOORBELL_INTID % 32)),
    ] {
        rig.withhold(withheld)?;
        assert_eq!(rig.run("base", &request(RESTART, A))?, "Ok(())");
        let said = rig.run("monitor", &format!("touch read {pending}"))?;
        assert!(said.ends_with(&format!("survived {bits:#x}")), "{said}");
    }
    rig.wait_for_denial("a_t monitor_t:domain notify")
}

#[test]
fn a_load_takes_effect_whole_and_everything_is_accounted_for() -> Result<()> {
    let rule = "peer_t rtc_device_t:device map";
    let rig = &mut Rig::start(3, &[rule])?;
    assert!(
        rig.run("peer", &format!("touch read {CLOCK}"))?
            .contains(REVOKED)
    );
    assert_eq!(rig.take_audit()?, [denial(rule)]);
    rig.withhold(&[])?;

    a_bad_policy_leaves_the_old_one_in_force(rig)?;
    guests_get_decisions_on_their_own_classes_only(rig)?;
    rules_about_logging_are_obeyed(rig)?;
    a_flood_is_counted_and_hides_no_other_denial(rig)?;
    a_channel_is_revoked_while_in_use(rig)
}

fn a_bad_policy_leaves_the_old_one_in_force(rig: &mut Rig) -> Result<()> {
    let strict = Policy::parse(
        &rig.without(&["peer_t link_channel_t:channel ring"]),
        "strict",
    )?;
    let strict = strict.bytes();
    let partial = Policy::parse("type hypervisor_t;", "partial")?;
    let now = rig.version;
    let next = rig.version + 1;
    for (table, version, outcome) in [
        (strict, now, Outcome::NOT_NEWER),
        (strict, now - 1, Outcome::NOT_NEWER),
        (&strict[..strict.len() - 4], next, Outcome::MALFORMED),
        (partial.bytes(), next, Outcome::MISSING_TYPE),
    ] {
        assert_eq!(rig.offer("monitor", table, version)?, i64::from(outcome.0));
    }
    for outside in [
        [0, 64, next],
        [WATCH_WINDOW + RAM, 64, next],
        [RAM, u64::MAX, next],
    ] {
        assert_eq!(
            rig.call("monitor", policy::LOAD, outside)?,
            Error::Invalid as i64
        );
    }
    // It has not been through the runtime, so no rule can let it in.
    rig.load(&(rig.generous.clone() + "allow peer_t hypervisor_t:security *;"))?;
    assert_eq!(rig.offer("peer", strict, u64::MAX)?, DENIED);
    assert_eq!(rig.run("peer", "policy ring 1")?, "rang 1");
    Ok(())
}

fn guests_get_decisions_on_their_own_classes_only(rig: &mut Rig) -> Result<()> {
    let resolve = |rig: &mut Rig, names| rig.run("peer", &format!("policy resolve {names}"));
    let open = resolve(rig, "guard_t gate_t door open")?.replace("question", "policy decide");
    let shut = resolve(rig, "guard_t gate_t door shut")?.replace("question", "policy decide");
    assert_eq!(
        [rig.run("peer", &open)?, rig.run("peer", &shut)?],
        ["Ok(1)", "Ok(0)"]
    );
    rig.wait_for_denial("guard_t gate_t:door shut")?;
    assert!(rig.run("base", &open)?.contains(REFUSED));
    assert_eq!(
        resolve(rig, "guard_t nobody_t door open")?,
        "Refused(UnknownName)"
    );
    for names in [
        "guard_t gate_t vault open",
        "base_t a_t core lend",
        "a_t a_t nothing open",
    ] {
        assert_eq!(resolve(rig, names)?, REFUSED);
    }
    // The peer has the first permission of `security`, which must not pass for `decide`.
    let sequence = open.split(' ').nth(2).context("no sequence")?;
    assert!(
        rig.run("peer", &format!("policy decide {sequence} 0 0 0 0"))?
            .contains(REFUSED)
    );

    rig.withhold(&["guard_t gate_t:door open"])?;
    assert_eq!(rig.run("peer", &open)?, "Err(Refused(Stale))");
    let open = resolve(rig, "guard_t gate_t door open")?.replace("question", "policy decide");
    assert_eq!(rig.run("peer", &open)?, "Ok(0)");
    Ok(())
}

fn rules_about_logging_are_obeyed(rig: &mut Rig) -> Result<()> {
    let rule = "peer_t link_channel_t:channel ring";
    let strict = rig.without(&[rule]);
    let denied = denial(rule);
    let granted = denied
        .replace("denied", "granted")
        .replace(" permissive=0", "");
    rig.take_audit()?;
    for (policy, rang, logged) in [
        (format!("{strict} dontaudit {rule};"), "rang 0", None),
        (
            format!("{strict} permissive peer_t;"),
            "rang 1",
            Some(denied.replace("=0", "=1")),
        ),
        (
            format!("{strict} allow {rule}; auditallow {rule};"),
            "rang 1",
            Some(granted),
        ),
    ] {
        rig.load(&policy)?;
        assert_eq!(rig.run("peer", "policy ring 1")?, rang);
        assert_eq!(rig.take_audit()?, Vec::from_iter(logged));
    }
    Ok(())
}

/// How many of the peer's denied rings `lines` show or count.
fn accounted<'a>(lines: impl Iterator<Item = &'a str>, denied: &str) -> u64 {
    let count = |line: &str| match line.split_once("audit: records of peer dropped: ") {
        Some((_, count)) => count.parse().unwrap_or(0),
        None => u64::from(line.ends_with(denied)),
    };
    lines.map(count).sum()
}

fn a_flood_is_counted_and_hides_no_other_denial(rig: &mut Rig) -> Result<()> {
    const FLOOD: u64 = 5000;
    let [flooded, other] = [
        "peer_t link_channel_t:channel ring",
        "base_t b_t:domain status",
    ];
    rig.withhold(&[flooded, other])?;
    let from = rig.machine.console().len();
    assert_eq!(rig.run("peer", &format!("policy ring {FLOOD}"))?, "rang 0");
    assert!(rig.run("base", &request(STATUS, B))?.contains(REFUSED));
    rig.wait_for_denial(other)?;
    let shown = rig
        .machine
        .wait_until("every denial, shown or counted", |transcript| {
            let lines = transcript.console()[from..].lines();
            (accounted(lines.clone(), &denial(flooded)) == FLOOD).then(|| lines.count() as u64)
        })?;
    assert!(shown < FLOOD / 5, "{shown} lines");
    let sent = rig.take_audit()?;
    assert_eq!(
        accounted(sent.iter().map(String::as_str), &denial(flooded)),
        FLOOD
    );
    assert!(sent[..2].contains(&denial(other)), "{sent:?}");
    Ok(())
}

fn a_channel_is_revoked_while_in_use(rig: &mut Rig) -> Result<()> {
    let memory = rig.machine.system().layout().channels[0];
    let counter = memory.start + memory.size / 2 + RING as u64;
    rig.withhold(&[])?;
    rig.run("peer", "policy stream")?;
    let from = rig.machine.console().len();
    let first = rig.machine.read_memory(counter, 8)?;
    while rig.machine.read_memory(counter, 8)? == first {}

    rig.withhold(&["peer_t link_channel_t:channel use"])?;
    let last = rig.machine.read_memory(counter, 8)?;
    rig.machine
        .wait_until("the peer's fault", |t| t.console()[from..].find(REVOKED))?;
    assert_eq!(rig.machine.read_memory(counter, 8)?, last);
    assert_eq!(rig.run("base", "policy ring 1")?, "rang 1");
    Ok(())
}
