//! What happens to any Linux now and then raises no alarm, and lets no program run unmeasured.

use std::fs;

use anyhow::ensure;
use bartizan_abi::wire::Source;
use bartizan_harness::Result;
use bartizan_initramfs::RELAY_PID_PATH;

use crate::device::{Device, LONG_TIMEOUTS, SHORT_TIMEOUTS, Setup};

/// Functions for Linux's shell.
const FUNCTIONS: &str = r#"
# Prints the process ID of one of the agent's services.
service() { ps | awk "/[a]gent $1/ { print \$1 }"; }
# Makes and runs a program that no list has, and no earlier one was like.
stranger() {
    read id </proc/sys/kernel/random/uuid
    printf '#!/bin/sh\n# %s\n' $id >"$1" && chmod +x "$1" && "$1"
}
# Succeeds if such a program can be made in this folder, and cannot run.
guarded() { ! stranger "$1/stranger" 2>/dev/null && rm "$1/stranger"; }
# Suspends for so many seconds. With the count written back, it fails if the alarm comes too soon.
nap() {
    count=$(cat /sys/power/wakeup_count) && echo $count >/sys/power/wakeup_count &&
        echo 0 >/sys/class/rtc/rtc0/wakealarm && echo +$1 >/sys/class/rtc/rtc0/wakealarm &&
        echo freeze >/sys/power/state
}
"#;

#[test]
fn everyday_life_leaves_the_device_admitted_and_its_programs_measured() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let allowed = folder.path().join("policy.json");
    let policy = serde_json::json!({ "digests": {}, "excludes": ["/tmp/scratch/"] });
    fs::write(&allowed, policy.to_string())?;
    let tables = format!(
        "[domain.app]\nkernel = 'sample:sandbox'\nmemory = '4MiB'\n\
         [channel.app]\nbetween = ['linux', 'app']\n\
         [measurement]\nallow = {allowed:?}\nenforce = true\n"
    );
    let setup = Setup {
        kernel: "6.12",
        base: "devices = ['pci', 'rtc']",
        ..LONG_TIMEOUTS
    };
    let device = &mut setup.admitted_with(|boot| {
        let boot = boot.tables(&tables).deadline(900);
        boot.options(|options| options.admin = true)
    })?;
    device.run(FUNCTIONS)?;
    device.run("mkdir /tmp/scratch && bartizan-agent domain start app")?;

    for event in [
        mounts_and_large_files_come_and_go,
        memory_runs_out,
        services_crash,
        linux_suspends,
    ] {
        event(device)?;
        everything_still_works(device)?;
    }
    let log = device.proxy_log();
    assert!(
        !log.contains("unreachable") && !log.contains("quarantined"),
        "{log}"
    );

    device.run("kill -9 $(service measurer)")?;
    device.expect_finding(Source::MEASURER, 0)
}

/// Attests, which takes the relay, and returns the list as text.
fn attest(device: &mut Device) -> Result<String> {
    const ATTEST: &str = "attest --reference image.reference --export evidence";
    let started = std::time::Instant::now();
    // It fails while the relay is between two connections.
    while let (status, said) = device.operate("bartizan", ATTEST)?
        && status != Some(0)
    {
        ensure!(
            status == Some(1) && started.elapsed() < device.timeout,
            "{said}"
        );
    }
    let list = device.session().folder().join("evidence/list.txt");
    Ok(String::from_utf8_lossy(&fs::read(list)?).into_owned())
}

fn everything_still_works(device: &mut Device) -> Result<()> {
    let name = device.run("guarded /tmp && f=/tmp/scratch/$id && stranger $f && echo $f")?;
    let name = name.lines().last().unwrap_or_default();
    assert!(attest(device)?.contains(&format!(" {name}\n")), "{name}");
    let channel = "/dev/bartizan/channel.app";
    let echoed = device.run(&format!("echo echo hello >{channel}; head -n 1 {channel}"))?;
    assert!(echoed.contains("hello"), "{echoed}");
    device.expect_admitted()
}

fn mounts_and_large_files_come_and_go(device: &mut Device) -> Result<()> {
    for script in [
        "mount -t tmpfs t p; mount -t proc proc p; umount p; guarded p; umount p",
        // Each gets the numbers of the last.
        "for i in 1 2 3; do mount -t tmpfs t p; cp /bin/busybox p/true; p/true; guarded p; umount p; done",
        r"mount -t tmpfs t p; truncate -s 1000G p/large; printf '\177ELF' 1<>p/large
          head -c 4 p/large; umount p",
    ] {
        device.run(&format!("mkdir -p /m/p; (set -e; cd /m; {script})"))?;
    }
    Ok(())
}

fn memory_runs_out(device: &mut Device) -> Result<()> {
    const SERVICES: &str = "echo $(service relay) $(service measurer) $(service serve)";
    let before = device.run(SERVICES)?;
    let scores = device.run("cat /proc/$$/oom_score_adj /proc/$(pidof udhcpc)/oom_score_adj")?;
    assert_eq!(scores, "0\n0", "only the agent's services are exempt");
    // The next DHCP client starts by dropping this lease, which must not happen under a later ping.
    device.run("ip -4 address flush dev eth0 scope global")?;
    // The filler is killed only after all that is not exempt. Linux panics if it lacks memory and
    // has nothing left to kill, so the filler holds its memory itself: a file would be freed only
    // after Linux had stopped waiting for it. Its parent is there to be killed if even that is late.
    let filled = device.shell(
        r#"echo -1000 >/proc/$$/oom_score_adj
           size=$(awk '/MemTotal/ { print $2 - 1024 }' /proc/meminfo)
           sh -c "echo -999 >/proc/self/oom_score_adj
                  dd if=/dev/zero of=/dev/null count=1 bs=${size}k; exit""#,
    )?;
    assert_eq!(filled.status, 128 + 9, "{filled:?}");
    device.wait_for("the DHCP client died of signal 9")?;
    device.run("until pidof udhcpc; do :; done")?;
    assert_eq!(device.run(SERVICES)?, before);
    Ok(())
}

fn services_crash(device: &mut Device) -> Result<()> {
    device.run(&format!(
        "old=$(cat {RELAY_PID_PATH}); kill -KILL $old
         until [ -s {RELAY_PID_PATH} ] && ! grep -qx $old {RELAY_PID_PATH}; do :; done
         rm /dev/bartizan/channel.app; kill -ABRT $(service serve)
         until [ -e /dev/bartizan/channel.app ]; do :; done"
    ))?;
    let relay = device.run(&format!("cat /proc/$(cat {RELAY_PID_PATH})/cmdline"))?;
    assert!(relay.contains("relay"), "{relay}");
    Ok(())
}

fn linux_suspends(device: &mut Device) -> Result<()> {
    // A slow host may take any time to get Linux to sleep.
    device.run("seconds=2; until nap $seconds; do seconds=$((seconds + 1)); done")?;
    everything_still_works(device)?;
    // Now with the hooks at work.
    device.run(
        "while [ ! -e /tmp/enough ]; do guarded /tmp && stranger /tmp/scratch/busy || exit; done \
             & busy=$!
         nap 2; nap 2; touch /tmp/enough; wait $busy",
    )?;
    Ok(())
}

#[test]
#[ignore = "slow"]
fn a_long_suspend_is_silence_and_a_shutdown_right_after_one_is_heard() -> Result<()> {
    let device = &mut SHORT_TIMEOUTS.admitted_with(|boot| boot.tables("[measurement]"))?;
    device.run("echo enabled >/sys/class/tty/ttyAMA0/power/wakeup")?;
    let sleep = |device: &mut Device, then: &str| -> Result<()> {
        device.launch(&format!("echo freeze >/sys/power/state && {then}"))?;
        device.verdict("unreachable")?;
        device.send("\n")
    };
    sleep(device, "echo awake $?")?;
    device.expect("awake 0")?;
    device.expect_admitted()?;

    sleep(device, "poweroff")?;
    device.expect_proxy("unreachable: the device has shut down")?;
    assert!(!device.proxy_log().contains("quarantined"));
    Ok(())
}
