//! An RTOS that fails and is updated beside a watched Linux, and Linux's own watchdog.

use std::fs;

use bartizan_abi::program::HEAD;
use bartizan_harness::{Boot, Machine, Result, binary};
use bartizan_initramfs::File;
use bartizan_keys::lifecycle;
use bartizan_keys::signing::SecretKey;
use bartizan_parts::Sources;

const WATCHED: &str = "
    monitor.kernel = { payload = 'kernel-integrity', watch = 'linux', core = 3, period = '1min' }
    [domain.linux]
    role = 'base'
    kernel = 'debian:6.1'
    memory = '192MiB'
    cores = [0]";

fn refused(machine: &mut Machine, words: &str, cause: &str) -> Result<()> {
    let output = machine.shell(&format!("bartizan-agent domain {words}"))?;
    assert!(
        output.status != 0 && output.text.contains(cause),
        "{words}: {output:?}"
    );
    Ok(())
}

#[test]
fn an_rtos_that_hangs_is_reported_and_then_updated_while_linux_runs() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let ring = lifecycle::create(folder.path())?;
    let key = ring.secret_key("current")?;
    let guest = binary("bartizan-test-guests", "test-guest")?;
    // It never feeds its watchdog, so no slow host can make a difference.
    let system = |memory: &str| {
        format!(
            "keys = {{ ring = {:?}, release = false }}
            measurement.programs = false
            {WATCHED}
            [domain.rtos]
            kernel = {guest:?}
            memory = '{memory}'
            cores = [2]
            cmdline = 'supervision cause; echo last words; supervision hang'
            paging = {{ local = '1MiB', mode = 'sealed' }}
            watchdog = '5s'
            updatable = true
            restartable = true
            version = 3",
            ring.folder
        )
    };
    // The new program differs in a word that it prints.
    let mut program = fs::read(&guest)?;
    let word = program
        .windows(11)
        .position(|text| text == b", failures ")
        .expect("it has the word");
    program[word + 2..][..8].copy_from_slice(b"FAILURES");
    let sign = |memory, key: &SecretKey, version| -> Result<Vec<u8>> {
        let system = Boot::new(&system(memory)).system()?;
        Sources::default().sign_program(&system, "rtos", program.clone(), key, version)
    };
    let good = sign("4MiB", &key, 5)?;
    let altered = |at: usize| {
        let mut file = good.clone();
        file[at] ^= 4;
        file
    };
    let bad = [
        ("head", altered(200), "altered"),
        ("body", altered(HEAD + 5000), "altered"),
        ("short", good[..good.len() - 1].to_vec(), "cut short"),
        (
            "foreign",
            sign("4MiB", &SecretKey::new(&[7; _]), 5)?,
            "not trusted",
        ),
        (
            "development",
            sign("4MiB", &SecretKey::development(), 5)?,
            "not trusted",
        ),
        (
            "larger",
            sign("8MiB", &key, 5)?,
            "another system, domain or layout",
        ),
        ("plain", program.clone(), "not a signed program"),
    ];
    let mut files = Vec::from_iter(
        bad.iter()
            .map(|(name, bytes, _)| File::data(format!("/{name}"), bytes.clone())),
    );
    files.extend([
        File::data("/good", good.clone()),
        File::data("/older", sign("4MiB", &key, 4)?),
    ]);

    let boot = Boot::new(&system("4MiB"))
        .long_timeouts()
        .options(|options| options.admin = true);
    let machine = &mut boot
        .initramfs(move |it| it.files.extend(files.clone()))
        .start()?;
    machine.wait_for_proxy("admitted")?;
    let told = machine.wait_for_proxy("rtos failed: watchdog, pc 0x")?;
    assert!(told.contains("it has stopped (failure 1 "), "{told}");
    let (_, report) = machine.operate("bartizan-proxy", "report device")?;
    for part in [
        "rtos failed on core 0 and stopped: watchdog",
        "x20 0xdead",
        "| last words",
        "its watchdog",
    ] {
        assert!(report.contains(part), "{part}: {report}");
    }

    machine.wait_for_shell()?;
    for (name, _, cause) in bad {
        refused(machine, &format!("update rtos /{name}"), cause)?;
    }
    refused(machine, "update kernel /good", "`updatable`")?;
    refused(machine, "restart kernel", "`restartable`")?;
    assert_eq!(machine.console().matches("[hv] rtos started").count(), 1);

    let said = machine.run("bartizan-agent domain update rtos /good")?;
    assert!(said.contains("rtos restarts with version 5"), "{said}");
    machine.wait_for("[rtos] cause update, FAILURES 0")?;
    refused(machine, "update rtos /older", "has version 5")?;
    machine.run("bartizan-agent domain restart rtos")?;
    machine.wait_for("[rtos] cause base, FAILURES 0")?;

    // The proxy has judged the list with the update in it by the time that it hears of this.
    machine.wait_for_proxy("(failure 2 ")?;
    let (_, report) = machine.operate("bartizan-proxy", "report device")?;
    assert!(
        report.contains("admitted") && !machine.proxy_log().contains("quarantined"),
        "{report}"
    );
    let (_, status) = machine.operate("bartizan-proxy", "status --json")?;
    let status = status.replace(' ', "");
    assert!(
        status.contains("\"domain_failures\":") && !status.contains("\"domain_failures\":0"),
        "{status}"
    );
    assert_eq!(machine.console().matches("[hv] linux started").count(), 1);
    Ok(())
}

fn linux_is_restarted_when_it_hangs(board: &str) -> Result<()> {
    let system =
        format!("{WATCHED}\ncmdline = 'panic=0'\nwatchdog = '10s'\nwatchdog_boot = '4min'");
    let machine = &mut Boot::new(&system).board(board).long_timeouts().start()?;
    machine.wait_for_proxy("admitted")?;
    machine.wait_for_shell()?;
    // Its kernel feeds the watchdog by itself, for as long as no program takes that over.
    assert!(
        machine
            .run("sleep 12; dmesg | grep gwdt")?
            .contains("10s timeout")
    );
    assert!(!machine.console().contains("watchdog expired"));
    machine.launch("echo c > /proc/sysrq-trigger")?;
    machine.expect("[hv] fault in linux on core 0: watchdog expired")?;
    machine.wait_for_proxy("linux failed: watchdog, pc 0xffff")?;
    machine.wait_for_shell()?;
    assert!(
        machine
            .run("dmesg | grep gwdt")?
            .contains("System reset by WDT")
    );
    assert!(!machine.proxy_log().contains("quarantined"));
    Ok(())
}

#[test]
#[ignore = "slow"]
fn linuxs_own_driver_feeds_its_watchdog() -> Result<()> {
    linux_is_restarted_when_it_hangs("qemu-virt")
}

#[test]
#[ignore = "slow"]
fn linuxs_own_driver_feeds_its_watchdog_on_the_pi() -> Result<()> {
    linux_is_restarted_when_it_hangs("raspi4")
}
