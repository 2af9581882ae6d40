//! A policy that is wrong is refused, at the word that is at fault.

use bartizan_havc::Name;
use bartizan_havc::compile::{Hint, Kind, Policy};
use proptest::prelude::*;
use proptest::test_runner::Config;

const START: &str = "class channel class door class channel { ring } class door { open shut }
attribute all; type a_t, all; type b_t; typeattribute b_t all;\n";

#[test]
fn each_mistake_is_named_and_pointed_at() {
    // The fault starts at the `^`.
    for (mistake, message) in [
        ("^alow a_t b_t:door open;", "does not start a statement"),
        ("^bool b true;", "`bool` is not supported"),
        (
            "allow a_t b_t:door open^\ntype c_t;",
            "expected `;`, not `type`",
        ),
        ("allow a_t b_t:door open^ shut;", "expected `;`"),
        ("allow a_t b_t^ door open;", "expected `:`"),
        ("allow a_t b_t:door { open^, shut };", "expected a name"),
        ("allow a_t b_t:door { ^};", "expected a name"),
        ("allow a_t b_t:door { open^", "the policy ends"),
        ("allow a_t ^c_t:door open;", "no type `c_t`"),
        ("allow a_t b_t:^dor open;", "no class `dor`"),
        ("allow a_t b_t:^core lend;", "does not declare class `core`"),
        ("allow a_t b_t:door ^opn;", "no permission `opn`"),
        ("allow a_t b_t:channel ^use;", "no permission `use`"),
        (
            "allow a_t b_t:{ door channel } ^open;",
            "class `channel` has no",
        ),
        ("allow a_t b_t:door { open -^shut };", "only a type"),
        ("allow a_t b_t:^* open;", "cannot stand for classes"),
        ("allow ^* b_t:door open;", "only `neverallow`"),
        ("allow a_t ^~b_t:door open;", "only `neverallow`"),
        ("allow ^self b_t:door open;", "`self` cannot"),
        ("neverallow a_t ~^self:door open;", "`self` cannot"),
        ("type ^a_t;", "declared twice"),
        ("attribute ^b_t;", "declared twice"),
        ("class ^door", "declared twice"),
        ("class c class c { p ^p }", "declared twice"),
        ("class core class core { ^steal }", "no permission `steal`"),
        ("class ^c { p }", "no class `c`"),
        ("type c_t, ^none;", "no attribute `none`"),
        ("type ^self;", "expected a name"),
        ("type ^9_t;", "expected a name"),
        ("type caf^é_t;", "cannot hold 'é'"),
        (
            "type ^a_name_that_is_forty_one_characters_long_;",
            "at most 40",
        ),
        ("permissive ^all;", "is an attribute"),
        ("role r types ^c_t;", "no type `c_t`"),
        ("sid kernel u:r:^c_t", "no type `c_t`"),
        (
            "neverallow * self:door *; ^allow all b_t:door shut;",
            "`b_t b_t:door shut` must never",
        ),
    ] {
        let error = Policy::compile(&[START, &mistake.replace('^', "")].concat()).unwrap_err();
        assert!(error.message.contains(message), "{mistake}: {error}");
        assert_eq!(
            Some(error.place.start - START.len()),
            mistake.find('^'),
            "{mistake}"
        );
    }
}

#[test]
fn limits_are_refused_where_they_are_passed() {
    let each = |count, item: fn(usize) -> String| String::from_iter((0..count).map(item));
    let permissions = |count| {
        format!(
            "class c class c {{ {} }}",
            each(count, |i| format!("p{i} "))
        )
    };
    let classes = |count| each(count, |index| format!("class c{index} "));
    let types = |count| each(count, |index| format!("type t{index}, all;")) + "attribute all;";
    let square = |count| types(count) + "class c class c { p } allow all all:c p;";
    let nested = |depth| {
        format!(
            "{START} allow a_t b_t:door {}open{};",
            "{".repeat(depth),
            "}".repeat(depth)
        )
    };
    for (fits, too_many, culprit) in [
        (permissions(32), permissions(33), "p32"),
        (classes(48), classes(49), "c48"),
        (types(4096), types(4097), "t4096"),
        (square(200), square(206), "allow all all:c p;"),
        (square(200), square(4096), "allow all all:c p;"),
        (nested(32), nested(100_000), "{"),
    ] {
        Policy::compile(&fits).unwrap();
        assert_eq!(
            &too_many[Policy::compile(&too_many).unwrap_err().place],
            culprit
        );
    }
}

#[test]
fn an_action_leads_back_to_its_rules() {
    let text = format!(
        "{START} allow a_t b_t:door shut; ALLOW all -b_t {{ self b_t }}:door *;
         allow b_t a_t:door open; auditallow all all:door ~shut;"
    );
    let policy = Policy::compile(&text).unwrap();
    let table = policy.table();
    let name = |text| Name::new(text).unwrap();
    let [a, b] = ["a_t", "b_t"].map(|text| table.find_type(&name(text)).unwrap());
    let door = table.find_class(&name("door")).unwrap();
    let open = table.find_permission(door, &name("open")).unwrap();
    let rules = policy
        .rules(a, b, open)
        .map(|rule| (rule.kind, &text[rule.place.clone()]));
    let expected = [
        (Kind::Allow, "ALLOW all -b_t { self b_t }:door *;"),
        (Kind::AuditAllow, "auditallow all all:door ~shut;"),
    ];
    assert_eq!(Vec::from_iter(rules), expected);
}

#[test]
fn any_text_compiles_or_is_refused_at_a_place_inside_it() {
    let config = Config::with_cases(2000);
    let words = "allow neverallow type class sid role types user roles permissive self a_t all door \
        open { } { } : : ; ; , - ~ * # \n é \u{A0}";
    let word = prop::sample::select(Vec::from_iter(words.split(' ')));
    proptest!(config, |(words in prop::collection::vec(word, 0..12))| {
        let text = START.to_owned() + &words.join(" ");
        match Policy::compile(&text) {
            Ok(policy) => prop_assert_eq!(policy.table().verify(|| ()), Ok(())),
            Err(error) => {
                prop_assert!(text.get(error.place).is_some());
                if let Hint::Against(place, _) = error.hint {
                    prop_assert!(text.get(place).is_some());
                }
            }
        }
    });
}
