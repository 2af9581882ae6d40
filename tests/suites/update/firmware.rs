//! The real monitor updates a real card under Linux, with `run` as the board's boot loader.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::Result;
use bartizan_abi::card::{BACKLOG, BOOTING, RECORDS, SECTOR, SPARE};
use bartizan_abi::update::{Outcome, Stage, Step};
use bartizan_bundle::Bundle;
use bartizan_card::disk;
use bartizan_emulator::network::HOST;
use bartizan_fakes::board::Booted;
use bartizan_fakes::courier::Courier;
use bartizan_fetch::linux::Kernel;
use bartizan_harness::site::{CARD, DEVICE, Release, Site};
use bartizan_harness::{Machine, UNUSED_CALL, kernel_symbol};
use bartizan_initramfs::RELAY_PID_PATH;
use bartizan_keys::keyring::{CURRENT, Keyring};
use bartizan_keys::proxy_key::Keys;

use crate::backlog::earlier_programs;
use crate::rig::{self, Sample, assert_alterations_are_refused, deliver, offer};

fn assert_never_quarantined(machine: &mut Machine) {
    let log = machine.proxy_log();
    assert!(!log.contains("quarantined"), "{log}");
}

/// A site whose card has release 1, and which has the bundle of `next`.
fn site_with(board: &'static str, next: Release<'_>) -> Result<Site> {
    let site = Site::new(board)?;
    site.first_card("")?;
    site.bundle(next)?;
    Ok(site)
}

/// Boots the card, with a way out for [`take_over`].
fn start_with_listener(site: &Site, versions: &[u64]) -> Result<(Machine, TcpListener)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;
    let port = listener.local_addr()?.port();
    let boot = site
        .boot(versions)
        .options(|options| options.network.host_ports.push(port));
    Ok((boot.interleaved().start()?, listener))
}

/// A site whose releases measure their programs.
fn measuring_site(board: &'static str) -> Result<Site> {
    let mut site = Site::new(board)?;
    site.tables = "[measurement]".into();
    site.first_card("")?;
    Ok(site)
}

fn withhold_link(machine: &mut Machine) -> Result<()> {
    machine.wait_for_shell()?;
    let stop = "kill $p && while [ -e /proc/$p ]; do usleep 10000; done";
    (machine.run(&format!("p=$(cat {RELAY_PID_PATH}) && {stop}"))).map(drop)
}

/// Cuts the power once the next boot would find that the card `has_it`.
fn cut_once_stored(
    site: &Site,
    machine: &mut Machine,
    has_it: impl Fn(&mut Booted) -> bool,
) -> Result<()> {
    let card = File::open(site.path(CARD))?;
    let mut hardware = Sample::new(1).card();
    let records = RECORDS.map(|start| start..start + SECTOR as u64);
    machine.wait_until("the card", |_| {
        // The monitor writes these in the other order.
        for span in records.iter().chain([&BACKLOG]) {
            let mut bytes = vec![0; (span.end - span.start) as usize];
            card.read_exact_at(&mut bytes, span.start).unwrap();
            hardware.put(span.start, &bytes);
        }
        has_it(&mut rig::start(&mut hardware).unwrap()).then_some(())
    })?;
    machine.cut_power()
}

fn is_admitted_after_a_cut(machine: &mut Machine) -> Result<()> {
    machine.cut_power()?;
    machine.expect_proxy("its card shows no unknown program from before the cut")?;
    machine.expect_proxy("admitted")?;
    assert_never_quarantined(machine);
    Ok(())
}

fn cannot_hide_a_program_behind_a_cut(site: &Site, machine: &mut Machine) -> Result<()> {
    withhold_link(machine)?;
    machine.run("cp $(which busybox) /tmp/true && echo >>/tmp/true && /tmp/true")?;
    cut_once_stored(site, machine, |next| {
        earlier_programs(next).is_some_and(|names| names.contains(&"/tmp/true".into()))
    })?;
    let cause = machine.expect_proxy("quarantined")?;
    assert!(cause.contains("an earlier boot ran /tmp/true"), "{cause}");
    Ok(())
}

/// Takes the proxy's place, and offers the device all that no proxy of ours would. Its release has
/// security level 1. Also returns a release that it would take.
fn take_over(
    site: &Site,
    machine: &mut Machine,
    listener: &TcpListener,
) -> Result<(Courier, Sample)> {
    let port = listener.local_addr()?.port();
    withhold_link(machine)?;
    machine.run(&format!("bartizan-agent relay --proxy {HOST}:{port} &"))?;
    let (stream, _) = machine.wait_until("the relay", |_| listener.accept().ok())?;
    stream.set_read_timeout(Some(machine.timeout))?;
    let keys = Keys::load(&site.path(DEVICE).join("proxy.key"))?;
    let mut courier = Courier::answer(stream, &keys)?;
    let device = &mut |step: Step<'_>| courier.send(step).unwrap();

    let next = Sample {
        board: machine.system().board().name,
        key: Keyring::open(&site.path("ring"))?
            .secret_key(CURRENT)?
            .into(),
        security: 1,
        ..Sample::new(3)
    };
    for (sample, reason) in next.clone().refused() {
        assert_eq!(offer(device, &sample.bundle()?).outcome, reason);
    }
    assert_alterations_are_refused(device, &next.bundle()?)?;
    Ok((courier, next))
}

#[test]
#[ignore = "slow"]
fn a_pi_refuses_what_it_must_and_writes_a_slot_while_linux_uses_the_card() -> Result<()> {
    let site = Site::new("raspi4")?;
    site.first_card("security = 1")?;
    let (mut machine, listener) = start_with_listener(&site, &[1])?;
    machine.expect_proxy("admitted")?;
    site.mount(&mut machine, 1)?;
    assert_ne!(
        machine
            .shell("echo no | dd of=/dev/mmcblk0p1 conv=fsync")?
            .status,
        0
    );
    machine.run(
        "(until [ -e /tmp/stop ]; do head -c 20000 /dev/urandom >/tmp/a && cp /tmp/a /d/a && sync && \
         echo 3 >/proc/sys/vm/drop_caches && cmp /tmp/a /d/a && echo ok || echo bad; done >/tmp/log; \
         touch /tmp/done) &",
    )?;
    let (mut courier, next) = take_over(&site, &mut machine, &listener)?;
    let (standing, _) = deliver(&mut |step| courier.send(step).unwrap(), &next.bundle()?);
    assert_eq!(standing.stage, Stage::STAGED);
    let rounds = machine
        .run("touch /tmp/stop; until [ -e /tmp/done ]; do usleep 50000; done; uniq /tmp/log")?;
    assert!(
        rounds.ends_with("ok") && !rounds.contains("bad"),
        "{rounds}"
    );
    assert!(!machine.console().contains("[hv] refused"));

    let mut slot = vec![0; next.boot().len()];
    let start = disk::table_of(&site.path(CARD))?.span(SPARE).start;
    File::open(site.path(CARD))?.read_exact_at(&mut slot, start)?;
    assert!(slot == next.boot());
    Ok(())
}

fn is_updated_and_then_refuses(board: &'static str) -> Result<()> {
    let site = measuring_site(board)?;
    site.bundle(Release {
        keys: "security = 1",
        ..Release::plain(2)
    })?;
    let (mut machine, listener) = start_with_listener(&site, &[1, 2])?;
    // QEMU's SD card is slow.
    machine.timeout *= 5;
    machine.set_deadline(machine.timeout);
    site.mount(&mut machine, 1)?;
    machine.run("echo kept >/d/note && umount /d")?;
    machine.expect("[loader] booting partition 2, once")?;
    machine.expect("release 2, on trial")?;
    machine.expect_proxy("release 2 is on trial")?;
    machine.expect_proxy("release 2 is committed")?;
    site.mount(&mut machine, 2)?;
    assert!(machine.run("cat /d/note")?.ends_with("kept"));
    assert_never_quarantined(&mut machine);

    let card = site.path(CARD);
    let committed = disk::read_file(&card, BOOTING)?;
    let (mut courier, _) = take_over(&site, &mut machine, &listener)?;
    let replayed = Bundle::open(&site.path("2.bundle"))?;
    assert_eq!(
        offer(&mut |step| courier.send(step).unwrap(), &replayed).outcome,
        Outcome::NOT_NEWER
    );
    assert!(disk::read_file(&card, BOOTING)? == committed);
    is_admitted_after_a_cut(&mut machine)?;
    assert!(machine.expect("[kernel] release ")?.ends_with("release 2"));
    cannot_hide_a_program_behind_a_cut(&site, &mut machine)?;
    drop(machine);

    // Whoever has the card can put the old release back, or take the card to another board.
    let refusal = format!(
        "{:#}",
        site.tool(&format!("update 1.toml {CARD}")).unwrap_err()
    );
    assert!(refusal.contains("may refuse one of level 0"), "{refusal}");
    let table = disk::table_of(&card)?;
    File::options()
        .write(true)
        .open(&card)?
        .write_all_at(&table.swapped().0, 0)?;
    let start = || site.boot(&[1, 2]).interleaved().start();
    start()?.expect("this release has security level 0, and the board takes none below 1")?;
    fs::remove_file(card.with_added_extension("fuses"))?;
    start()?.expect("the card's identity is sealed to another board")?;

    // Nor can they change a byte of it.
    let file = File::options().write(true).open(&card)?;
    file.write_all_at(b"changed", table.span(SPARE).start + (8 << 20))?;
    let mut machine = start()?;
    machine.expect("[loader] partition 1 is refused")?;
    machine.expect("[loader] booting partition 2").map(drop)
}

#[test]
fn a_device_is_updated_with_its_root_and_then_refuses_what_it_must() -> Result<()> {
    is_updated_and_then_refuses("qemu-virt")
}

#[test]
#[ignore = "slow"]
fn a_pi_is_updated_likewise() -> Result<()> {
    is_updated_and_then_refuses("raspi4")
}

#[test]
#[ignore = "slow"]
fn a_cut_hides_nothing_on_a_pi_and_needs_no_operator_if_it_is_healthy() -> Result<()> {
    let site = measuring_site("raspi4")?;
    let machine = &mut site.boot(&[1]).interleaved().deadline(600).start()?;
    machine.expect_proxy("admitted")?;
    is_admitted_after_a_cut(machine)?;
    cannot_hide_a_program_behind_a_cut(&site, machine)?;
    let (code, said) = machine.operate("bartizan-proxy", "release device")?;
    assert_eq!(code, Some(0), "{said}");
    machine.expect_proxy("admitted")?;

    withhold_link(machine)?;
    let code = kernel_symbol(machine.image(), &Kernel::debian("6.1")?, UNUSED_CALL)?;
    machine.flip_bit(code + 13, 0)?;
    cut_once_stored(&site, machine, |next| next.updater.verdict().is_some())?;
    let cause = machine.expect_proxy("quarantined")?;
    assert!(cause.contains("kernel code changed"), "{cause}");
    Ok(())
}

/// Has release 2 tried, does `meanwhile` once its trial has begun, and returns the proxy's cause.
fn falls_back(
    board: &'static str,
    next: Release<'_>,
    meanwhile: fn(&mut Machine) -> Result<()>,
) -> Result<String> {
    let site = site_with(board, next)?;
    let mut machine = site.boot(&[1, 2]).interleaved().start()?;
    machine.expect("[loader] booting partition 2, once")?;
    meanwhile(&mut machine)?;
    machine.expect("[loader] booting partition 1")?;
    let cause = machine.expect_proxy("release 2 fell back: ")?;
    site.mount(&mut machine, 1)?;
    machine.run("ping -c 1 -W 60 10.0.2.2")?;
    assert_never_quarantined(&mut machine);
    Ok(cause)
}

#[test]
#[ignore = "slow"]
fn a_release_whose_linux_panics_falls_back_with_the_panic() -> Result<()> {
    let next = Release {
        cmdline: "rdinit=/nothing",
        ..Release::plain(2)
    };
    let cause = falls_back("qemu-virt", next, |_| Ok(()))?;
    assert!(cause.contains("Linux failed: Kernel panic"), "{cause}");
    Ok(())
}

/// Its Linux has a shell and no relay.
const SILENT: Release<'_> = Release {
    version: 2,
    keys: "deadline = '10s'",
    cmdline: "rdinit=/bin/sh",
};

#[test]
#[ignore = "slow"]
fn a_release_that_is_not_admitted_falls_back_at_its_deadline() -> Result<()> {
    let cause = falls_back("qemu-virt", SILENT, |_| Ok(()))?;
    assert!(cause.contains("not admitted within 10 s"), "{cause}");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_release_whose_monitor_is_dead_is_ended_by_the_hypervisor() -> Result<()> {
    let cause = falls_back("qemu-virt", SILENT, |machine| {
        machine.expect("release 2, on trial")?;
        // Its code becomes undefined instructions.
        let monitor = machine.system().layout().domain("kernel").unwrap();
        let code = monitor
            .physical(bartizan_abi::monitor::RUNTIME.start)
            .unwrap();
        machine.write_memory(code, &[0; 64 << 10])
    })?;
    assert!(cause.contains("it hung, stopped or lost power"), "{cause}");
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_release_that_the_loader_refuses_falls_back() -> Result<()> {
    let site = Site::new("qemu-virt")?;
    site.first_card("")?;
    // The bundle is the ring's, but its boot key is not the board's.
    site.tool("key new other")?;
    let swap = || {
        ["boot.pem", "boot.key"].iter().try_for_each(|name| {
            let [own, other, aside] =
                ["ring", "other", "."].map(|folder| site.path(folder).join(name));
            fs::rename(&own, &aside)
                .and(fs::rename(&other, &own))
                .and(fs::rename(&aside, &other))
        })
    };
    swap()?;
    site.bundle(Release::plain(2))?;
    swap()?;
    let mut machine = site.boot(&[1, 2]).interleaved().start()?;
    machine.expect("partition 2 is refused: it is not signed by the board's key")?;
    machine.expect_proxy("release 2 fell back: the new release did not start")?;
    assert_never_quarantined(&mut machine);
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_tampered_linux_that_will_not_reboot_is_cured_all_the_same() -> Result<()> {
    let site = site_with("qemu-virt", Release::plain(2))?;
    let mut machine = site.boot(&[1]).interleaved().start()?;
    machine.expect_proxy("admitted")?;
    let code = kernel_symbol(machine.image(), &Kernel::debian("6.1")?, UNUSED_CALL)?;
    machine.flip_bit(code + 13, 0)?;
    machine.expect_proxy("quarantined: kernel code changed")?;
    machine.run("true")?;
    drop(machine);

    // The card tells a proxy that knows nothing.
    let mut machine = site.boot(&[1, 2]).interleaved().deadline(600).start()?;
    machine.timeout *= 3;
    machine.expect_proxy("quarantined: kernel code changed")?;
    machine.run("while which reboot; do rm $(which reboot); done")?;
    let (code, said) = machine.operate("bartizan-proxy", "update device")?;
    assert_eq!(code, Some(0), "{said}");
    machine.expect("cannot reboot for an update")?;
    machine.expect_proxy("release 2 is committed")?;
    site.mount(&mut machine, 2)?;
    machine.run("ping -c 1 -W 60 10.0.2.2").map(drop)
}

#[test]
#[ignore = "slow"]
fn an_update_that_linux_withholds_is_shown_as_stalled_and_then_resumes() -> Result<()> {
    let site = site_with("qemu-virt", Release::plain(2))?;
    let mut machine = site.boot(&[1, 2]).interleaved().deadline(600).start()?;
    machine.wait_for_shell()?;
    machine.expect_proxy("sending release 2")?;
    machine.run(&format!("kill $(cat {RELAY_PID_PATH})"))?;
    machine.expect_proxy("release 2 was cut off at")?;
    let stalled = "nothing has reached its monitor for two minutes";
    while !machine
        .operate("bartizan-proxy", "status")?
        .1
        .contains(stalled)
    {
        machine.idle(Duration::from_secs(10))?;
    }
    machine.run("(bartizan-agent relay &)")?;
    machine.expect_proxy("release 2 is committed").map(drop)
}

#[test]
#[ignore = "slow"]
fn the_rtos_misses_no_period_while_a_slot_is_written() -> Result<()> {
    for board in ["raspi4", "qemu-virt"] {
        let mut site = Site::new(board)?;
        site.tables = "[domain.rtos]\nkernel = 'sample:rtos'\nmemory = '4MiB'\ncores = [2]\ncmdline = 'report'".into();
        site.first_card("")?;
        site.bundle(Release::plain(2))?;
        let boot = site.boot(&[1, 2]).qemu(["-icount", "shift=0,sleep=off"]);
        let mut machine = boot.interleaved().deadline(900).start()?;
        machine.timeout *= 6;
        machine.expect("restarting, to try release 2")?;
        machine.assert_rtos_on_time()?;
    }
    Ok(())
}
