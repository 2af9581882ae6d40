//! The compiler and the log, beside `checkpolicy`, `sesearch` and `audit2allow`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use bartizan_fetch::debian;
use bartizan_harness::Result;
use bartizan_havc::audit::Record;
use bartizan_havc::compile::Policy;
use bartizan_havc::{Masks, Name, Table};
use bartizan_pack::{Board, System};
use bartizan_process::command;
use bartizan_workspace as workspace;
use fastrand::Rng;

const TYPES: usize = 9;
const ATTRIBUTES: usize = 4;
/// The first is the hypervisor's, whose bits are fixed. The others get 1 to 32 permissions.
const CLASSES: [&str; 4] = ["domain", "c1", "c2", "c3"];

/// SELinux's tools, and a folder to run them in.
struct Tools {
    /// Where each package is unpacked, with those that it depends on.
    roots: [PathBuf; 2],
    folder: tempfile::TempDir,
}

impl Tools {
    fn fetch() -> Result<Self> {
        Ok(Self {
            roots: [
                debian::host_package("policycoreutils-python-utils")?,
                debian::host_package("setools")?,
            ],
            folder: tempfile::tempdir()?,
        })
    }

    /// What this machine has installed was not fetched.
    fn find(&self, name: &str) -> PathBuf {
        let mut places = self
            .roots
            .iter()
            .map(|root| root.join("usr/bin").join(name));
        let fetched = places.find(|path| path.exists());
        fetched.unwrap_or_else(|| Path::new("/usr/bin").join(name))
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.find(name));
        let libraries = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let root = self.roots[0].display();
        command.env(
            "LD_LIBRARY_PATH",
            format!("{root}/usr/{libraries}:{root}/{libraries}"),
        );
        command.env(
            "PYTHONPATH",
            self.roots[0].join("usr/lib/python3/dist-packages"),
        );
        command.current_dir(&self.folder);
        command
    }

    fn script(&self, name: &str, arguments: &str) -> Result<String> {
        command::output(
            self.command("python3")
                .arg(self.find(name))
                .args(arguments.split(' ')),
        )
    }

    fn write(&self, name: &str, text: &str) -> Result<File> {
        fs::write(self.folder.path().join(name), text)?;
        Ok(File::open(self.folder.path().join(name))?)
    }

    /// Makes `policy.bin`.
    fn compile(&self, text: &str) -> Result<String> {
        self.write("policy.te", text)?;
        command::output(
            self.command("checkpolicy")
                .args(["-o", "policy.bin", "policy.te"]),
        )
    }
}

struct Random {
    text: String,
    /// The types that each type or attribute stands for.
    members: BTreeMap<String, BTreeSet<String>>,
}

fn types() -> impl Iterator<Item = String> {
    (0..TYPES).map(|index| format!("x{index}"))
}

fn some(rng: &mut Rng, choices: &[String], most: usize) -> Vec<String> {
    let count = rng.usize(1..=most);
    let mut chosen = rng.choose_multiple(choices.iter().cloned(), count);
    rng.shuffle(&mut chosen);
    chosen
}

fn braced(rng: &mut Rng, words: Vec<String>) -> String {
    match &words[..] {
        [only] if rng.bool() => only.clone(),
        [first, rest @ ..] if !rest.is_empty() && rng.u8(..4) == 0 => {
            format!("{{ {{ {} }} {first} }}", rest.join(" "))
        }
        _ => format!("{{ {} }}", words.join(" ")),
    }
}

fn type_set(rng: &mut Rng, names: &[String], is_target: bool, is_assertion: bool) -> String {
    let mut words = some(rng, names, 3);
    if rng.u8(..3) == 0 {
        words.extend(some(rng, names, 2).iter().map(|name| format!("-{name}")));
        rng.shuffle(&mut words);
    }
    match rng.u8(..10) {
        0 if is_assertion => return "*".into(),
        1 | 2 if is_assertion => return format!("~{}", braced(rng, words)),
        3 if is_target => return "self".into(),
        // `checkpolicy` 3.4 overlooks the other targets of a `neverallow` that has `self`.
        4 if is_target && !is_assertion => words.push("self".into()),
        _ => {}
    }
    braced(rng, words)
}

fn random(seed: u64) -> Random {
    let rng = &mut Rng::with_seed(seed);
    let mut text =
        String::from_iter(CLASSES.map(|class| format!("class {class}\n"))) + "sid kernel\n";
    let own = "status start load restart message notify"
        .split(' ')
        .map(str::to_owned);
    let mut permissions = vec![some(rng, &Vec::from_iter(own), 6)];
    for count in [rng.usize(1..4), rng.usize(4..32), 32] {
        permissions.push((0..count).map(|bit| format!("p{bit}")).collect());
    }
    permissions[2].push("decide".into());
    for (class, names) in CLASSES.iter().zip(&permissions) {
        text += &format!("class {class} {{ {} }}\n", names.join(" "));
    }

    let attributes = Vec::from_iter((0..ATTRIBUTES).map(|index| format!("a{index}")));
    let mut members = BTreeMap::from_iter(attributes.iter().map(|a| (a.clone(), BTreeSet::new())));
    text.extend(attributes.iter().map(|name| format!("attribute {name};\n")));
    for name in types() {
        let joined = if rng.u8(..5) == 0 {
            vec![]
        } else {
            some(rng, &attributes, 2)
        };
        text += &match (joined.join(", "), rng.bool()) {
            (list, _) if list.is_empty() => format!("type {name};\n"),
            (list, true) => format!("type {name}, {list};\n"),
            (list, false) => format!("type {name};\ntypeattribute {name} {list};\n"),
        };
        text.extend((rng.u8(..4) == 0).then(|| format!("permissive {name};\n")));
        for group in joined.into_iter().chain([name.clone()]) {
            members.entry(group).or_default().insert(name.clone());
        }
    }

    let names = Vec::from_iter(members.keys().cloned());
    let kinds = (0..40).map(|_| ["allow", "allow", "auditallow", "dontaudit"][rng.usize(..4)]);
    let kinds = Vec::from_iter(kinds.chain((seed % 2 == 1).then_some("neverallow")));
    for kind in kinds {
        let [source, target] =
            [false, true].map(|target| type_set(rng, &names, target, kind == "neverallow"));
        let (classes, choices) = match rng.usize(..=CLASSES.len()) {
            index @ ..4 => (CLASSES[index], &permissions[index]),
            _ => ("{ c1 c2 c3 }", &permissions[1]),
        };
        let chosen = some(rng, choices, 4);
        let vector = match rng.u8(..8) {
            0 => "*".into(),
            // `checkpolicy` writes a rule with no permissions into a file that `sesearch` refuses.
            1 if chosen.len() < choices.len() => format!("~{}", braced(rng, chosen)),
            _ => braced(rng, chosen),
        };
        text += &format!("{kind} {source} {target}:{classes} {vector};\n");
    }
    let all = Vec::from_iter(types()).join(" ");
    text += &format!("role r;\nrole r types {{ {all} }};\nuser u roles r;\nsid kernel u:r:x0\n");
    Random { text, members }
}

/// Every source, target and class.
fn keys() -> impl Iterator<Item = [String; 3]> {
    let pairs = types().flat_map(|source| types().map(move |target| (source.clone(), target)));
    pairs.flat_map(|(s, t)| CLASSES.map(|class| [s.clone(), t.clone(), class.to_owned()]))
}

fn name(text: &str) -> Name {
    Name::new(text).expect("it is short")
}

/// The names of the permissions in one of the masks that our table has for a key.
fn ours(
    table: &Table,
    [source, target, class]: &[String; 3],
    mask: fn(Masks) -> u32,
) -> BTreeSet<String> {
    let [source, target] = [source, target].map(|of| table.find_type(&name(of)).unwrap());
    let class = table.find_class(&name(class)).unwrap();
    let mask = mask(table.decide(source, target, class).masks);
    let names = table.permission_names(class).unwrap();
    let bits = (0..32).filter(|bit| mask >> bit & 1 != 0);
    bits.map(|bit| names[bit].to_string()).collect()
}

#[test]
fn every_decision_and_every_refusal_is_checkpolicys() -> Result<()> {
    let tools = Tools::fetch()?;
    let mut refused = 0;
    let mut asserted = 0;
    let mut allowed = 0;
    for seed in 0..200 {
        let Random { text, .. } = random(seed);
        let policy = match (Policy::compile(&text), tools.compile(&text)) {
            (Ok(policy), Ok(_)) => policy,
            (Err(own), Err(theirs)) => {
                assert!(
                    own.message.contains("never") && format!("{theirs:#}").contains("neverallow")
                );
                refused += 1;
                continue;
            }
            (own, theirs) => panic!("{:?}, but {theirs:?}:\n{text}", own.map(drop)),
        };
        asserted += seed % 2;

        // Its own security server numbers contexts as it meets them, and the first is `sid kernel`.
        let mut session = String::from_iter(types().map(|name| format!("2\nu:r:{name}\n")));
        let sid = |name: &str| name[1..].parse::<u32>().unwrap() + 1;
        session
            .extend(keys().map(|[s, t, class]| format!("0\n{}\n{}\n{class}\n", sid(&s), sid(&t))));
        let session = tools.write("session", &(session + "q\n"))?;
        let mut debugger = tools.command("checkpolicy");
        let said = debugger
            .args(["-b", "-d", "policy.bin"])
            .stdin(session)
            .output()?
            .stdout;
        let said = String::from_utf8(said)?;
        let mut answers = said
            .lines()
            .filter_map(|line| line.strip_prefix("allowed {"));
        for key in keys() {
            let answer = answers.next().context("checkpolicy gave no answer")?;
            let theirs = BTreeSet::from_iter(
                answer
                    .split([' ', '}'])
                    .filter(|w| !w.is_empty())
                    .map(str::to_owned),
            );
            allowed += theirs.len();
            assert_eq!(
                ours(&policy.table(), &key, |m| m.allow),
                theirs,
                "{key:?} in\n{text}"
            );
        }
    }
    assert!(
        refused > 10 && asserted > 10 && allowed > 10_000,
        "{refused} {asserted} {allowed}"
    );
    Ok(())
}

#[test]
fn every_rule_and_permissive_type_is_what_sesearch_and_seinfo_find() -> Result<()> {
    let tools = Tools::fetch()?;
    for seed in (0..8).step_by(2) {
        let Random { text, members } = random(seed);
        tools.compile(&text)?;
        let mut found = BTreeMap::<_, BTreeSet<String>>::new();
        let rules = tools.script("sesearch", "-A --auditallow --dontaudit policy.bin")?;
        for line in rules.lines() {
            let words = Vec::from_iter(
                line.split([' ', ':', '{', '}', ';'])
                    .filter(|w| !w.is_empty()),
            );
            let [kind, sources, targets, class, permissions @ ..] = &words[..] else {
                panic!("{line}");
            };
            for source in &members[*sources] {
                for target in &members[*targets] {
                    let key = [source.clone(), target.clone(), class.to_string()];
                    let entry = found.entry((*kind, key)).or_default();
                    entry.extend(permissions.iter().map(|name| name.to_string()));
                }
            }
        }

        let policy = Policy::compile(&text)?;
        let table = policy.table();
        type Mask = fn(Masks) -> u32;
        let masks: [(_, Mask); 3] = [
            ("allow", |masks| masks.allow),
            ("auditallow", |masks| masks.audit_allow),
            ("dontaudit", |masks| masks.dont_audit),
        ];
        for (kind, mask) in masks {
            ensure!(found.keys().any(|(other, _)| *other == kind), "no {kind}");
            for key in keys() {
                let theirs = found.remove(&(kind, key.clone())).unwrap_or_default();
                assert_eq!(
                    ours(&table, &key, mask),
                    theirs,
                    "{kind} {key:?} in\n{text}"
                );
            }
        }
        let permissive = tools.script("seinfo", "policy.bin --flat --permissive")?;
        for of in types() {
            let own = table.find_type(&name(&of)).context("no such type")?;
            let is_permissive = table.decide(own, own, bartizan_havc::Class(0)).permissive;
            assert_eq!(
                is_permissive,
                permissive.lines().any(|line| line == of),
                "{of}"
            );
        }
    }
    Ok(())
}

#[test]
fn checkpolicy_takes_the_shipped_and_the_derived_policies() -> Result<()> {
    let tools = Tools::fetch()?;
    tools.compile(&fs::read_to_string(
        workspace::root().join("havc/policies/sandbox.te"),
    )?)?;
    for board in Board::all() {
        tools.compile(System::default_for(board)?.policy().text())?;
    }
    Ok(())
}

#[test]
fn audit2allow_turns_a_denial_into_the_rule_that_allows_it() -> Result<()> {
    let tools = Tools::fetch()?;
    let text = System::default_for(Board::find("qemu-virt")?)?
        .policy()
        .text()
        .to_owned();
    let record = |text: &str| -> Result<String> {
        let policy = Policy::compile(text)?;
        let table = policy.table();
        let [source, target] =
            ["sandbox_t", "linux_t"].map(|of| table.find_type(&name(of)).unwrap());
        let record = Record::new(&table, source, target, bartizan_havc::class::domain::STATUS);
        Ok(record.context("no record")?.to_string())
    };
    tools.compile(&text)?;
    tools.write(
        "log",
        &format!(
            "[hv] {}\n[hv] audit: records of sandbox dropped: 3\n",
            record(&text)?
        ),
    )?;
    let rules = tools.script("audit2allow", "-p policy.bin -i log")?;
    assert!(
        rules.contains("allow sandbox_t linux_t:domain status;"),
        "{rules}"
    );
    assert!(record(&(text + &rules))?.contains("granted"));
    Ok(())
}
