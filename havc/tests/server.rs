//! The cache never changes an answer, and a load is all or nothing.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bartizan_havc::class::core;
use bartizan_havc::compile::Policy;
use bartizan_havc::table::{Error, Header, MAX_BYTES};
use bartizan_havc::{
    Bank, Cache, Class, Counters, Label, LoadError, Name, Permission, Type, Vector,
};
use proptest::prelude::*;
use proptest::test_runner::Config;
use zerocopy::FromZeros;

struct Yield;

impl spin::RelaxStrategy for Yield {
    fn relax() {
        std::thread::yield_now();
    }
}

type Server<'a> = bartizan_havc::Server<'a, Yield>;

const TYPES: u16 = 24;
const GUEST: Class = Class(Class::FIRST_GUEST as u8);

fn banks() -> Box<[Bank; 2]> {
    let banks = Box::from_iter((0..2).map(|_| Bank::new_zeroed()));
    banks.try_into().ok().unwrap()
}

fn name(index: u16) -> Name {
    Name::new(&format!("t{index}")).unwrap()
}

/// Loads `bytes`, with `t0`, `t1` and so on as the fixed labels.
fn load(server: &Server, bytes: &[u8], version: u64) -> Result<(), LoadError> {
    let labels = Vec::from_iter((0..TYPES).map(|index| name(index).0));
    let copy = |offset, into: &mut [u8]| into.copy_from_slice(&bytes[offset..][..into.len()]);
    server.load(&labels, (version, bytes.len()), copy, || (), || ())
}

/// A policy in which the mask that each source has on each target tells `variant`. The variants also
/// number their types differently.
fn policy(variant: u16) -> Policy {
    let permissions = String::from_iter((0..32).map(|bit| format!("p{bit} ")));
    let mut text = format!("class c class c {{ {permissions} }} permissive t3;");
    text.extend((0..variant).map(|extra| format!("type a{extra};")));
    for source in 0..TYPES {
        text += &format!("type t{source};");
        for target in 0..TYPES {
            let own = variant % 8;
            let other = 8 + (source * 7 + target) % 24;
            text += &format!("allow t{source} t{target}:c {{ p{own} p{other} }};");
        }
        text += &format!("auditallow t{source} self:c *; dontaudit t{source} t1:c ~p9;");
    }
    Policy::compile(&text).unwrap()
}

fn uncached(policy: &Policy, source: u16, target: u16) -> Vector {
    let table = policy.table();
    let [source, target] = [source, target].map(|index| table.find_type(&name(index)).unwrap());
    table.decide(source, target, GUEST).into()
}

#[test]
fn the_cached_answer_is_the_uncached_one_across_evictions() {
    let policy = policy(1);
    let mut banks = banks();
    let server = Server::new(&mut banks);
    load(&server, policy.bytes(), 1).unwrap();
    proptest!(Config::with_cases(8), |(keys in prop::collection::vec((0..TYPES, 0..TYPES), 3000))| {
        for entries in Cache::SIZES {
            let cache = Cache::new(entries).unwrap();
            for &(source, target) in &keys {
                let cached = server.lookup(&cache, Label(source), Label(target), GUEST);
                prop_assert_eq!(cached, uncached(&policy, source, target));
            }
            let Counters { hits, misses, evictions } = cache.counters();
            prop_assert_eq!(hits + misses, keys.len() as u64);
            prop_assert_eq!((hits > 0, evictions > 0), (entries > 0, entries > 0));
            prop_assert!(entries == 0 || misses - evictions <= entries as u64);
        }
    });
}

#[test]
fn keys_that_differ_in_any_one_bit_are_kept_apart() {
    let mut banks = banks();
    let server = Server::new(&mut banks);
    load(&server, policy(0).bytes(), 1).unwrap();
    for key in 0..200u64 {
        for bit in 0..40 {
            let cache = Cache::new(32).unwrap();
            for key in [key, key ^ 1 << bit] {
                let source = Label(key as u16);
                let target = Label((key >> 16) as u16);
                server.lookup(&cache, source, target, Class((key >> 32) as u8));
            }
            assert_eq!(cache.counters().hits, 0, "{key} {bit}");
        }
    }
}

#[test]
fn no_core_gives_a_stale_answer_once_a_racing_load_is_over() {
    const LOADS: u64 = 60;
    let policies = Vec::from_iter((0..8).map(policy));
    let mut banks = banks();
    let server = Server::new(&mut banks);
    load(&server, policies[0].bytes(), 0).unwrap();
    let caches = [32, 256].map(|entries| Cache::new(entries).unwrap());
    let begun = AtomicU64::new(0);
    let over = AtomicU64::new(0);
    let done = AtomicBool::new(false);
    let core = |cache: &Cache| {
        for turn in (0..=u16::MAX)
            .cycle()
            .take_while(|_| !done.load(Ordering::SeqCst))
        {
            // Mostly a few keys, so that old entries would go on hitting.
            let source = turn % 3;
            let target = if turn % 512 == 0 { turn % 23 } else { 0 };
            let oldest = over.load(Ordering::SeqCst);
            let answer = server.lookup(cache, Label(source), Label(target), GUEST);
            let mut lawful = oldest..=begun.load(Ordering::SeqCst);
            let gives = |version| uncached(&policies[version as usize % 8], source, target);
            assert!(
                lawful.any(|version| gives(version) == answer),
                "stale after {oldest}"
            );
            if turn % 100 == 0 {
                server.refresh(cache);
                std::thread::yield_now();
            }
        }
    };
    std::thread::scope(|scope| {
        let cores = caches.each_ref().map(|cache| scope.spawn(|| core(cache)));
        for version in 1..=LOADS {
            begun.store(version, Ordering::SeqCst);
            load(&server, policies[version as usize % 8].bytes(), version).unwrap();
            while !caches.iter().all(|cache| server.is_current(cache))
                && !cores.iter().any(|core| core.is_finished())
            {
                std::thread::yield_now();
            }
            over.store(version, Ordering::SeqCst);
        }
        done.store(true, Ordering::SeqCst);
    });
    assert!(caches.iter().all(|cache| cache.counters().hits > 0));
}

#[test]
fn a_miss_never_mixes_a_new_answer_with_old_ones() {
    let old = policy(0);
    let new = policy(1);
    let mut banks = banks();
    let server = Server::new(&mut banks);
    let cache = Cache::new(256).unwrap();
    load(&server, old.bytes(), 1).unwrap();
    let ask = |source| server.lookup(&cache, Label(source), Label(0), GUEST);
    assert_eq!(ask(0), uncached(&old, 0, 0));
    load(&server, new.bytes(), 2).unwrap();
    assert!(!server.is_current(&cache));
    assert_eq!(
        [ask(1), ask(0)],
        [1, 0].map(|source| uncached(&new, source, 0))
    );
}

#[test]
fn a_refused_policy_leaves_the_old_one_in_force() {
    let old = policy(0);
    let new = policy(1);
    let mut banks = banks();
    let server = Server::new(&mut banks);
    load(&server, old.bytes(), 5).unwrap();
    let good = new.bytes().to_vec();
    let mut unsorted = good.clone();
    unsorted[size_of::<Header>()..][..8].rotate_left(4);
    let mut wild_choice = good.clone();
    wild_choice[good.len() - 3] = 0xFF;
    let damaged = LoadError::Table(Error::Damaged);
    let partial = Policy::compile("type t0; type t2;").unwrap();
    for version in [0, 4, 5] {
        assert_eq!(load(&server, &good, version), Err(LoadError::NotNewer));
    }
    for (bytes, refusal) in [
        (partial.bytes().to_vec(), LoadError::MissingType(Label(1))),
        (vec![], LoadError::Table(Error::Foreign)),
        (vec![7; 4096], LoadError::Table(Error::Foreign)),
        (good[..good.len() - 4].to_vec(), damaged),
        (good[..good.len() - 1].to_vec(), damaged),
        ([&good[..], &[0; 4]].concat(), damaged),
        (vec![0; MAX_BYTES + 4], damaged),
        (unsorted, damaged),
        (wild_choice, damaged),
    ] {
        assert_eq!(load(&server, &bytes, 9), Err(refusal));
        let answer = server.lookup(&Cache::new(0).unwrap(), Label(0), Label(2), GUEST);
        assert_eq!(answer, uncached(&old, 0, 2));
    }
    assert_eq!(load(&server, &good, 6), Ok(()));
}

#[test]
fn a_load_holds_up_no_decision_and_shuts_out_another_load() {
    let old = policy(0);
    let mut banks = banks();
    let server = Server::new(&mut banks);
    load(&server, old.bytes(), 1).unwrap();
    let bytes = policy(1).bytes().to_vec();
    let mut pauses = 0;
    let copy = |offset, into: &mut [u8]| into.copy_from_slice(&bytes[offset..][..into.len()]);
    let pause = || {
        pauses += 1;
        assert_eq!(load(&server, &bytes, 3), Err(LoadError::Busy));
        let answer = server.lookup(&Cache::new(0).unwrap(), Label(0), Label(2), GUEST);
        assert_eq!(answer, uncached(&old, 0, 2));
    };
    server
        .load([], (2, bytes.len()), copy, pause, || ())
        .unwrap();
    assert!(pauses > bytes.len() / 1024);
}

#[test]
fn what_no_policy_names_is_denied() {
    let mut banks = banks();
    let server = Server::new(&mut banks);
    let cache = Cache::new(32).unwrap();
    assert_eq!(
        server.lookup(&cache, Label(0), Label(0), GUEST).allowed(),
        0
    );
    load(&server, policy(0).bytes(), 0).unwrap();
    server.refresh(&cache);
    for stranger in [
        Label(TYPES),
        Label::of(Type(TYPES)),
        Label::of(Type(4096)),
        Label(u16::MAX),
    ] {
        for (source, target) in [(stranger, Label(0)), (Label(0), stranger)] {
            assert_eq!(server.lookup(&cache, source, target, GUEST).allowed(), 0);
        }
    }
    let lend = server.lookup(&cache, Label(0), Label(0), core::LEND.class);
    assert!(!lend.allows(core::LEND) && lend.logs(core::LEND));
}

#[test]
fn each_kind_of_rule_has_its_effect_and_its_line() {
    let mut text = String::from_iter((0..TYPES).map(|index| format!("type t{index};")));
    text += "class core class core { reclaim switch lend } permissive t1;
        allow t0 t2:core { lend switch }; auditallow t0 t2:core { switch reclaim };
        dontaudit { t0 t1 } t3:core reclaim;";
    let mut banks = banks();
    let server = Server::new(&mut banks);
    let cache = Cache::new(32).unwrap();
    load(&server, Policy::compile(&text).unwrap().bytes(), 0).unwrap();
    let outcome = |source, target, permission: Permission| {
        let source = Label(source);
        let target = Label(target);
        let vector = server.lookup(&cache, source, target, permission.class);
        let record = server.record(&cache, source, target, permission).unwrap();
        let line = vector.logs(permission).then(|| record.to_string());
        (vector.allows(permission), line.unwrap_or_default())
    };
    let line = |what, source, end| {
        format!("avc:  {what} for  scontext=u:r:{source} tcontext=u:r:t2 tclass=core{end}")
    };
    assert_eq!(outcome(0, 2, core::LEND), (true, String::new()));
    assert_eq!(
        outcome(0, 2, core::SWITCH),
        (true, line("granted  { switch }", "t0", ""))
    );
    let denied = |source, end| line("denied  { reclaim }", source, end);
    assert_eq!(
        outcome(0, 2, core::RECLAIM),
        (false, denied("t0", " permissive=0"))
    );
    assert_eq!(
        outcome(1, 2, core::RECLAIM),
        (true, denied("t1", " permissive=1"))
    );
    assert_eq!(outcome(0, 3, core::RECLAIM), (false, String::new()));
    assert_eq!(outcome(1, 3, core::RECLAIM), (true, String::new()));
}

#[test]
fn no_damage_makes_the_server_panic_or_forge_a_line() {
    let good = policy(0).bytes().to_vec();
    let mut banks = banks();
    let damage = (
        prop_oneof![0..size_of::<Header>(), 0..good.len()],
        any::<u8>(),
    );
    let banks = std::cell::RefCell::new(&mut banks);
    proptest!(Config::with_cases(300), |(changes in prop::collection::vec(damage, 1..6))| {
            let mut bytes = good.clone();
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            let mut banks = banks.borrow_mut();
            let server = Server::new(&mut banks);
            if load(&server, &bytes, 1).is_ok() {
                let cache = Cache::new(32).unwrap();
                for index in 0..64 {
    let source = Label::of(Type(index.into()));
    let class = Class(index / 2);
                    server.lookup(&cache, source, Label(0), class);
                    if let Some(record) = server.record(&cache, source, Label(0), Permission::new(GUEST, index)) {
                        prop_assert!(record.to_string().bytes().all(|b| (b' '..=b'~').contains(&b)));
                    }
                }
            }
        });
}
