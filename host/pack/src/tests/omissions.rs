//! Which checks a system is said to do without.

use super::Folder;

const LINUX: &str = "
    board = 'qemu-virt'
    domain.linux = { role = 'base', kernel = 'debian:6.1', memory = '128MiB', cores = [0] }
";
const MONITOR: &str = "[monitor.a]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n";
const ENFORCED: &str = "[measurement]\nallow = []\nenforce = true\n";

/// The names in the last part of what `check` prints.
fn omitted(folder: &Folder, text: &str) -> String {
    let summary = folder.check(text).unwrap().to_string();
    let (_, rows) = summary.split_once("\nchecks omitted\n").unwrap();
    let names = rows.lines().filter_map(|row| row.split_whitespace().next());
    Vec::from_iter(names).join(" ")
}

#[test]
fn each_key_that_switches_a_check_off_is_named() {
    let folder = Folder::new();
    folder.put("list.json", br#"{"digests": {}, "excludes": ["/tmp/"]}"#);
    let strict = format!("{LINUX}{MONITOR}{ENFORCED}");
    assert_eq!(omitted(&folder, &strict), "release-keys");
    let guest = "domain.b = { kernel = 'linux', memory = '128MiB', cores = [1] }\n[monitor";
    let all_checks =
        "skip = ['processes', 'mappings', 'registers', 'modules', 'executable-memory']";
    for (from, to, names) in [
        (
            "allow = []",
            "allow = []\nprograms = false",
            "program-measurement",
        ),
        (
            "allow = []\nenforce = true",
            "judge = false",
            "allow-list allow-list-enforcement",
        ),
        ("allow = []\nenforce = true", "", "allow-list-enforcement"),
        ("[]\nenforce = true", "[]", "allow-list-enforcement"),
        ("[]", "'list.json'", "excluded-paths"),
        ("= 3", "= 3\nenforce = false", "write-protection"),
        ("= 3", "= 3\nskip = ['registers']", "registers"),
        (
            "= 3",
            &format!("= 3\n{all_checks}"),
            "mappings registers modules module-files executable-memory processes",
        ),
        ("= 3", "= 3\nfunction_tracing = 'allow'", "function-tracing"),
        ("= 3", "= 3\nskip = 'module-files'", "module-files"),
        ("= 3", "= 3\nkprobes = 'report'", "kprobes"),
        ("[monitor", guest, "guest-linux"),
    ] {
        let text = strict.replace(from, to);
        assert_eq!(omitted(&folder, &text), format!("{names} release-keys"));
    }
}

#[test]
fn a_system_that_names_no_list_enforces_what_its_image_carries() {
    let text = format!("{LINUX}{MONITOR}[measurement]\nenforce = true");
    assert_eq!(omitted(&Folder::new(), &text), "release-keys");
}

#[test]
fn a_check_that_any_monitor_makes_is_not_omitted() {
    let first = "skip = ['processes', 'mappings']\nkprobes = 'allow'\n";
    let second = MONITOR.replace(".a", ".b").replace('3', "2");
    let text =
        format!("{LINUX}{ENFORCED}{MONITOR}{first}{second}skip = 'mappings'\nenforce = true");
    assert_eq!(omitted(&Folder::new(), &text), "mappings release-keys");
}

#[test]
fn one_monitor_enforces_unless_the_file_or_its_policy_rules_that_out() {
    let folder = Folder::new();
    let enforcing = |text: &str| {
        let system = folder.check(text).unwrap();
        Vec::from_iter(system.monitors().map(|it| it.monitor().unwrap().enforces))
    };
    let second = MONITOR.replace(".a", ".b").replace('3', "2");
    for (first_key, second_key, expected) in [
        ("", "", [true, false]),
        ("", "enforce = true", [false, true]),
        ("enforce = false", "", [false, true]),
        ("enforce = false", "enforce = false", [false, false]),
    ] {
        let text = format!("{LINUX}{MONITOR}{first_key}\n{second}{second_key}");
        assert_eq!(enforcing(&text), expected, "{text}");
    }

    let text = format!("{LINUX}{MONITOR}[policy]\nfile = 'my.te'");
    for (key, is_named) in [("", false), ("enforce = false", true)] {
        let system = folder.check(&format!("{LINUX}{MONITOR}{key}")).unwrap();
        folder.put("my.te", system.policy().text().as_bytes());
        assert_eq!(enforcing(&text), [!is_named]);
        let names = omitted(&folder, &text);
        assert_eq!(names.contains("write-protection"), is_named, "{names}");
    }
}

#[test]
fn a_system_with_no_monitor_is_neither_attested_nor_watched() {
    assert_eq!(
        omitted(&Folder::new(), LINUX),
        "attestation program-measurement allow-list allow-list-enforcement kernel-integrity \
         write-protection"
    );
}

#[test]
fn each_accepted_risk_is_named() {
    let text = "board = 'awkward'
        [domain.base]
        role = 'base'
        kernel = 'raw.bin'
        memory = '4MiB'
        cores = [0]
        devices = ['sd', 'clocks']
        accept = { dma = ['sd'], boot_medium = ['sd'], interference = ['clocks'] }
    ";
    assert_eq!(
        omitted(&Folder::new(), &format!("{text}{ENFORCED}")),
        "attestation dma-isolation boot-medium-isolation device-isolation"
    );
}

#[test]
fn a_policy_with_a_permissive_type_is_named() {
    let folder = Folder::new();
    let text = format!("{LINUX}[policy]\nfile = 'my.te'");
    let derived = folder.check(LINUX).unwrap().policy().text().to_owned();
    for (rule, is_named) in [("", false), ("permissive linux_t;", true)] {
        folder.put("my.te", format!("{derived}\n{rule}").as_bytes());
        let names = omitted(&folder, &text);
        assert_eq!(names.contains("policy-enforcement"), is_named, "{names}");
    }
}

#[test]
fn reference_values_name_all_but_those_that_a_proxys_allow_list_can_change() {
    let own = MONITOR.replace("kernel-integrity", "payload.elf");
    let image = Folder::new().pack(&format!("{LINUX}{own}")).image;
    assert_eq!(
        image.reference().unwrap().omitted.unwrap().to_string(),
        "program-measurement, allow-list-enforcement, kernel-integrity, write-protection, \
         release-keys"
    );
}
