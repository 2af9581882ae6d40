use bartizan_abi::call::{self, AlarmSource};
use bartizan_abi::control::Refusal;
use bartizan_abi::image::flag;
use bartizan_abi::policy::{Names, Outcome};
use bartizan_havc::audit::RateLimiter;
use sha2::{Digest, Sha256};

use super::*;
use crate::fake::platform::{Event, hardware, take_events};
use crate::fake::system::*;
use crate::fake::{BUFFER, Rig};
use crate::ids::GuestAddr;
use crate::memory::tables::Attributes;

/// Has `domain` load `table` on core 2, while the other cores take their kicks. Also returns the
/// digest that was measured.
fn load_as(
    rig: &mut Rig,
    domain: usize,
    table: &[u8],
    version: u64,
) -> (Result<u64, Error>, Option<[u8; 32]>) {
    rig.write(domain, BUFFER, table);
    let request = LoadRequest {
        table: GuestAddr(BUFFER),
        length: table.len() as u64,
        version,
    };
    let mut measured = None;
    rig.core(2);
    let caller = rig.caller(domain);
    let pause = || {
        [0, 1, 3, 2]
            .into_iter()
            .for_each(|core| rig.take_interrupts(core))
    };
    let result = load(caller, request, |digest| measured = Some(digest), pause);
    (result, measured)
}

fn channel_halves(rig: &Rig) -> [Option<Attributes>; 2] {
    let stage2 = rig.domain(SANDBOX).stage2.lock();
    [0, 0x2000].map(|offset| {
        stage2
            .lookup(CHANNEL + offset)
            .map(|(_, attributes)| attributes)
    })
}

#[test]
fn after_a_load_no_core_and_no_mapping_follows_the_old_policy() {
    let mut rig = Rig::new();
    let mapped = [
        Some(Attributes::GUEST_DATA),
        Some(Attributes::GUEST_READ_ONLY),
    ];
    assert_eq!(channel_halves(&rig), mapped);
    // This puts the decision in core 1's cache.
    rig.core(1);
    assert_eq!(rig.call(SANDBOX, call::CHANNEL_RING, &[0]), Ok(0));

    let strict = policy(&["sandbox_t link_t"]);
    let digest = Sha256::digest(&strict).into();
    assert_eq!(load_as(&mut rig, EYES, &strict, 1), (Ok(0), Some(digest)));
    assert_eq!(channel_halves(&rig), [None; 2]);
    assert!(take_events().contains(&Event::InvalidateAll));
    rig.core(1);
    assert_eq!(
        rig.call(SANDBOX, call::CHANNEL_RING, &[0]),
        Err(Error::Denied)
    );

    assert_eq!(load_as(&mut rig, EYES, &policy(&[]), 2).0, Ok(0));
    assert_eq!(channel_halves(&rig), mapped);
    assert!(rig.console().contains("policy version 2 is in force"));
}

#[test]
fn a_load_that_fails_is_not_measured_and_changes_nothing() {
    let mut rig = Rig::new();
    let strict = policy(&["sandbox_t link_t"]);
    let outcome = |Outcome(code)| (Ok(code.into()), None);
    assert_eq!(
        load_as(&mut rig, BASE, &strict, 1),
        (Err(Error::Denied), None)
    );
    assert_eq!(
        load_as(&mut rig, EYES, &strict, 0),
        outcome(Outcome::NOT_NEWER)
    );
    assert_eq!(
        load_as(&mut rig, EYES, &strict[8..], 1),
        outcome(Outcome::MALFORMED)
    );
    let another = rig.hv.policy.loading.lock();
    assert_eq!(
        load_as(&mut rig, EYES, &strict, 1),
        outcome(Outcome::INTERRUPTED)
    );
    drop(another);
    assert_eq!(rig.call(SANDBOX, call::CHANNEL_RING, &[0]), Ok(0));
}

#[test]
fn a_question_is_answered_only_under_the_policy_that_numbered_it() {
    let mut rig = Rig::new();
    let base = rig.caller(BASE);
    let names = |target| Names::new(["base_t", target, "door", "open"]).unwrap();
    let allowed = |question| questions::decide(base, question).map(|answer| answer.allowed);
    let question = questions::resolve(base, &names("paged_t")).unwrap();
    assert_eq!(allowed(question), Ok(1));
    assert_eq!(
        questions::resolve(base, &names("eyes_t")).and_then(allowed),
        Ok(0)
    );
    assert_eq!(
        questions::resolve(base, &names("none_t")).err(),
        Some(Refusal::UnknownName)
    );
    let stranger = questions::resolve(rig.caller(PAGED), &names("none_t"));
    assert_eq!(stranger.err(), Some(Refusal::Denied));

    load_as(&mut rig, EYES, &policy(&[]), 1).0.unwrap();
    assert_eq!(allowed(question), Err(Refusal::Stale));
}

#[test]
fn a_flood_of_denials_is_counted_and_hides_no_other_domains() {
    let rig = Rig::denying(&["channel ring", "base_t link_t"]);
    rig.audit_lines();
    hardware(|hardware| hardware.ticks = 100_000_000);
    for domain in [SANDBOX; 100].into_iter().chain([BASE]) {
        assert_eq!(
            rig.call(domain, call::CHANNEL_RING, &[0]),
            Err(Error::Denied)
        );
    }
    let lines = rig.audit_lines();
    let count = |text| lines.iter().filter(|line| line.contains(text)).count() as u64;
    assert_eq!(count("scontext=u:r:sandbox_t"), RateLimiter::BURST);
    assert_eq!(count("scontext=u:r:base_t"), 1);
    assert_eq!(count("audit: records of sandbox dropped: 84"), 1);

    rig.hv.policy.audit.show_counts(rig.hv.domains);
    assert!(rig.console().contains("records of sandbox dropped: 84"));
}

#[test]
fn a_denial_quarantines_once_until_a_release_and_only_where_the_system_says() {
    let rig = Rig::denying(&["channel ring", "base_t link_t"]);
    let findings = |domain| {
        rig.call(domain, call::CHANNEL_RING, &[0]).unwrap_err();
        rig.alarms()
    };
    assert_eq!(findings(BASE), []);
    assert_eq!(findings(SANDBOX), [(AlarmSource::Denial, 0)]);
    assert_eq!(findings(SANDBOX), []);
    rig.call(EYES, call::RELEASE, &[0]).unwrap();
    assert_eq!(findings(SANDBOX), [(AlarmSource::Denial, 0)]);
}

#[test]
fn the_base_has_a_store_only_if_it_is_exposed_and_the_policy_consents() {
    for (flags, denied, attributes, could_map) in [
        (
            flag::EXPOSE_STORE,
            &[][..],
            Some(Attributes::GUEST_DATA),
            true,
        ),
        (flag::EXPOSE_STORE, &["map_store"], None, true),
        (0, &[], None, false),
    ] {
        let rig = Rig::with(denied, |domains| domains[PAGED].flags |= flags);
        let base = rig.caller(BASE);
        let store = rig.domain(PAGED).config.ram[0].host.start;
        let mapped = base.domain.stage2.lock().lookup(store);
        assert_eq!(mapped.map(|(_, attributes)| attributes), attributes);
        assert_eq!(mappings::could_map(base, GuestAddr(store)), could_map);
        let is_denial = |line: &String| line.contains("denied  { map_store }");
        assert_eq!(rig.audit_lines().iter().any(is_denial), !denied.is_empty());
    }
}
