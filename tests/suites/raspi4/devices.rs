//! Who gets which of the board's devices.

use std::time::Duration;

use bartizan_emulator::network::{GATEWAY, MAC};
use bartizan_emulator::session::{Options, Session};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Machine, NO_CIPHER_TESTS, Result, Turn, UNUSED_CALL, kernel_symbol};
use bartizan_pack::{Board, System};

use crate::rig::{ETHERNET, Folder, USB, boot, guest, register};

const GPIO: u64 = 0xFE20_0000;
const DWC2: u64 = 0xFE98_0000;

fn linux(series: &str, keys: &str) -> String {
    format!(
        "[domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '256MiB'\n\
         cores = [0, 1]\non_fault = 'stop'\n{keys}\n"
    )
}

fn status(machine: &mut Machine, path: &str) -> Result<String> {
    machine.run(&format!("head -c 4 /proc/device-tree{path}/status"))
}

#[test]
fn the_default_system_is_admitted_with_one_bus_master_that_root_cannot_program() -> Result<()> {
    let mut system = System::default_for(Board::find("raspi4")?)?;
    system.append_cmdline("linux", NO_CIPHER_TESTS)?;
    let devices = system.domains().iter().flat_map(|domain| &domain.devices);
    assert_eq!(
        Vec::from_iter(devices.map(|device| &device.name)),
        ["ethernet", "sd"]
    );

    let _turn = Turn::wait();
    let options = Options {
        proxy_arguments: vec!["--timeout=120s".into(), "--max-check-age=120s".into()],
        ..Options::default()
    };
    let mut machine = Machine::new(Session::start(system, &options)?);
    machine.set_deadline(Duration::from_secs(300));
    machine.wait_for_proxy("admitted")?;
    machine.run(&format!(
        "until ping -c 1 -W 1 {GATEWAY}; do usleep 50000; done"
    ))?;

    assert_eq!(machine.run("nproc")?, "2");
    let bypass = "cat /sys/devices/system/cpu/vulnerabilities/spec_store_bypass";
    assert_eq!(machine.run(bypass)?, "Not affected");
    let online = "/sys/devices/system/cpu/cpu1/online";
    assert_eq!(machine.run(&format!("echo 0 >{online}; nproc"))?, "1");
    assert_eq!(
        machine.run(&format!("echo 1 >{online}; cat {online}"))?,
        "1"
    );

    let address = format!("/proc/device-tree{ETHERNET}/local-mac-address");
    let expected = hex::encode(MAC);
    assert_eq!(machine.run(&format!("xxd -p {address}"))?, expected);
    assert_eq!(status(&mut machine, ETHERNET)?, "fail");
    machine.run("cd /sys/module; ls -d genet broadcom mdio_bcm_unimac")?;

    let victim = kernel_symbol(machine.image(), &Kernel::debian("6.12")?, UNUSED_CALL)?;
    machine.flip_bit(victim, 0)?;
    let verdict = machine.wait_for_proxy("quarantined")?;
    assert!(verdict.contains(&format!("{victim:#x}")), "{verdict}");

    // With no driver bound, only the lockdown stands between root and these registers.
    machine.run("echo fe980000.usb >/sys/bus/platform/drivers/dwc2/unbind")?;
    let attempt = machine.shell(&format!("devmem {DWC2:#x}"))?;
    assert!(attempt.text.contains("not permitted"), "{attempt:?}");
    Ok(())
}

#[test]
fn a_guest_owns_gpio_while_linux_runs_without_it_and_linuxs_dma_ends_with_linux() -> Result<()> {
    const FUNCTIONS_10_TO_19: u64 = GPIO + 4;
    const PULLS_16_TO_31: u64 = GPIO + 0xE8;
    const CONSOLE_ON_14_AND_15: u32 = 0b100_100 << 12;
    let commands = format!("touch read {FUNCTIONS_10_TO_19:#x}; touch write {PULLS_16_TO_31:#x}");
    let keys = "devices = ['gpio']\naccept.interference = ['gpio']\n";
    let text = linux("6.12", "") + &guest(2, &commands)? + keys;
    let mut machine = boot(&text).start()?;
    let said = machine.wait_until("the guest to finish", |transcript| {
        // The console breaks a line that stalls.
        let lines = transcript.console().lines();
        let said: String = lines
            .filter_map(|line| line.strip_prefix("[guest] "))
            .collect();
        said.contains("ready").then_some(said)
    })?;
    assert!(
        said.contains(&format!("survived {CONSOLE_ON_14_AND_15:#x}")),
        "{said}"
    );
    assert_eq!(register(&mut machine, PULLS_16_TO_31)?, 0);

    machine.run(&format!(
        "until ping -c 1 -W 1 {GATEWAY}; do usleep 50000; done"
    ))?;
    assert_eq!(machine.run("ls /sys/bus/gpio/devices")?, "");
    let transfers = |machine: &mut _| -> Result<u32> {
        let enabled = |channel: u64| Ok(register(machine, DWC2 + 0x500 + 0x20 * channel)? >> 31);
        (0..8).map(enabled).sum()
    };
    // The adapter's driver keeps a receive waiting, except while it is handling one.
    while transfers(&mut machine)? == 0 {}

    machine.launch(&format!("devmem {GPIO:#x}"))?;
    let fault = machine.wait_for("[hv] fault in linux")?;
    assert!(fault.contains(&format!("address {GPIO:#x}")), "{fault}");
    machine.wait_for("[hv] linux stopped")?;
    assert_eq!(transfers(&mut machine)?, 0);
    Ok(())
}

#[test]
fn on_a_real_board_linux_gets_ethernet_and_cannot_reach_its_stand_in() -> Result<()> {
    let folder = Folder::new()?;
    // The driver would find no hardware.
    let text = folder.pass_for_real("disabled")? + &linux("6.1", "");
    let boot = boot(&text).initramfs(|initramfs| initramfs.load.clear());
    let mut machine = boot.interleaved().start()?;
    assert_eq!(status(&mut machine, ETHERNET)?, "okay");
    assert_eq!(status(&mut machine, USB)?, "fail");
    machine.launch(&format!("devmem {DWC2:#x}"))?;
    let fault = machine.wait_for("[hv] fault in linux")?;
    assert!(fault.contains(&format!("address {DWC2:#x}")), "{fault}");
    Ok(())
}

#[test]
fn every_device_that_can_be_assigned_is_stopped_at_boot_and_reaches_its_owner() -> Result<()> {
    let keys = "role = 'base'
        devices = ['sd', 'pcie', 'firmware', 'i2c0', 'i2c1', 'spi0', 'uart1']
        accept = { dma = ['pcie', 'firmware'], interference = ['firmware'] }";
    let pages = [
        0xFE34_0000u32,
        0xFE00_B898,
        0xFE20_5000,
        0xFE80_4000,
        0xFE20_4000,
        0xFE21_5004,
    ];
    let commands = pages.map(|page| format!("touch read {page:#x}")).join(";");
    let mut machine = boot(&(guest(0, &commands)? + keys)).start()?;
    machine.wait_for("ready")?;
    assert_eq!(machine.console().matches("survived").count(), pages.len());
    Ok(())
}

#[test]
fn check_names_each_risk_and_each_thing_that_cannot_be_shared() -> Result<()> {
    let folder = Folder::new()?;
    let other = guest(0, "")?;
    for (keys, reasons) in [
        (
            "devices = ['sd-unfiltered', 'firmware', 'gpio', 'pcie']".to_owned(),
            &[
                r#"accept.dma = ["sd-unfiltered", "firmware", "pcie"]"#,
                r#"accept.boot_medium = ["sd-unfiltered"]"#,
                r#"accept.interference = ["firmware", "gpio"]"#,
            ][..],
        ),
        (
            "devices = ['sd', 'sd-unfiltered']".to_owned(),
            &["are the same device"],
        ),
        (
            "devices = ['watchdog']".to_owned(),
            &["the hypervisor keeps"],
        ),
        (
            format!("devices = []\n{other}devices = ['ethernet']"),
            &["only the base"],
        ),
    ] {
        let refusal = folder.refusal("", &keys);
        assert!(
            reasons.iter().all(|reason| refusal.contains(reason)),
            "{refusal}"
        );
    }
    Ok(())
}
