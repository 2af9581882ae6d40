//! What happens to any Linux now and then raises no alarm, and lets no program run unmeasured.

use std::fs;

use anyhow::ensure;
use bartizan_abi::wire::Source;
use bartizan_harness::Result;
use bartizan_initramfs::RELAY_PID_PATH;

use crate::device::{Device, LONG_TIMEOUTS, SHORT_TIMEOUTS, Setup};

/// What `sha256sum` gives for ELF's four magic bytes, filled up with zeros to 1,100 MiB.
const LARGE: &str = "8b2717dcad86b16b17869e1e7d07809eef06af6631bf70e3738cb2e0f8bbafcf";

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
# Returns once the measurer has looked at the mounts, as it does before it lets a program run.
# Without a path, the shell would run its own copy of the applet and open nothing.
settle() { /bin/true; }
# Succeeds if the measurer has this file open.
hashing() { ls -l /proc/$(service measurer)/fd 2>/dev/null | grep -q "$1"; }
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
    let policy =
        serde_json::json!({ "digests": { "large": [LARGE] }, "excludes": ["/tmp/scratch/"] });
    fs::write(&allowed, policy.to_string())?;
    let tables = format!(
        "[domain.app]\nkernel = 'sample:sandbox'\nmemory = '4MiB'\n\
         [channel.app]\nbetween = ['linux', 'app']\n\
         [measurement]\nallow = {allowed:?}\nenforce = true\n"
    );
    let setup = Setup {
        base: "devices = ['pci', 'rtc']",
        ..LONG_TIMEOUTS
    };
    let device = &mut setup.admitted_with(|boot| {
        let boot = boot.tables(&tables).deadline(900);
        let boot = boot.options(|options| options.admin = true);
        boot.initramfs(|initramfs| initramfs.carry.push("overlay".into()))
    })?;
    // The large file takes QEMU a while.
    device.timeout *= 4;
    device.run(FUNCTIONS)?;
    device.run("mkdir /tmp/scratch && bartizan-agent domain start app")?;

    for event in [
        mounts_come_go_and_cover_each_other,
        a_large_file_holds_up_only_its_opener,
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

fn mounts_come_go_and_cover_each_other(device: &mut Device) -> Result<()> {
    for script in [
        // What cannot be watched covers what is.
        "mount -t tmpfs t p; settle; mount -t proc proc p; settle; umount p; guarded p; umount p",
        // Each gets the numbers of the last.
        "for i in 1 2 3; do mount -t tmpfs t p; settle; guarded p; umount p; done",
        r#"d=$(printf 'a b\\\n\377 - x'); mkdir "$d"; mount -t tmpfs t "$d"; settle; guarded "$d"; umount "$d""#,
        // The path is longer than Linux takes or tells.
        "d=$(printf %0250d 0); for i in $(seq 17); do mkdir $d; cd -P $d 2>/dev/null; done
         mkdir p; mount -t tmpfs t p; settle; guarded p; cp /bin/busybox p/true; p/true",
        "modprobe overlay; mkdir lower upper work; cp /bin/busybox lower/true
         mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work o p; settle
         p/true; guarded p; umount p",
        // A stack of mounts is built in another namespace and arrives whole, so the measurer never
        // has a path to the lower ones. Descriptors 7 and 8 still lead into those.
        r#"mkdir shared stack; mount -t tmpfs t shared; mount --make-shared shared
           mkdir shared/stack; mkfifo built
           unshare -m --propagation shared sh -ec '
               mount -t tmpfs t stack; mkdir -p stack/a stack/b/c
               mount -t tmpfs t stack/a; exec 7<stack/a; mount -t proc proc stack/a
               mount -t tmpfs t stack/b/c; exec 8<stack/b/c; mount -t tmpfs t stack/b
               mount --rbind stack shared/stack; echo >built; exec sleep 999' &
           read line <built; settle; guarded /proc/$!/fd/7; guarded /proc/$!/fd/8; kill $!
           [ -e shared/stack/a/uptime ]; [ ! -e shared/stack/b/c ]; umount -l shared"#,
        // Several at once. None may find its mount busy once the measurer has seen that.
        "for d in 1 2 3; do
             mkdir $d
             for i in $(seq 3); do
                 mount -t tmpfs t $d; mount -t proc proc $d; settle; umount $d
                 cp /bin/busybox $d/true; $d/true; umount $d
             done &
             jobs=\"$jobs $!\"
         done
         for job in $jobs; do wait $job; done",
    ] {
        device.run(&format!("mkdir -p /m/p; (set -e; cd /m; {script})"))?;
    }
    assert!(!attest(device)?.contains("not watched"));
    Ok(())
}

fn a_large_file_holds_up_only_its_opener(device: &mut Device) -> Result<()> {
    device.run(
        r"mkdir /large && mount -t tmpfs t /large && settle
          # A file becomes code only with its first bytes, so those come last.
          large() { truncate -s $2 $1 && printf '\177ELF' 1<>$1; }
          large /large/endless 1000G && large /large/program 1100M
          head -c 4 /large/endless & opener=$!
          until hashing endless; do :; done",
    )?;
    everything_still_works(device)?;
    // An older Linux cannot freeze the opener, and gives up the suspend. Nothing may hang over that.
    device.run("echo 500 >/sys/power/pm_freeze_timeout; nap 2; kill -0 $opener")?;
    // It is allowed only if its digest is right.
    assert_eq!(device.run("head -c 4 /large/program | tail -c 3")?, "ELF");
    assert!(attest(device)?.contains(&format!("{LARGE} /large/program")));
    // After a suspend that was given up, Linux wakes the opener for no lesser signal.
    device.run("kill -KILL $opener && ! wait $opener")?;
    // The measurer drops a file that nobody waits for before it turns to the next open.
    device.run("settle; umount /large").map(drop)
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
    // Now with the measurer at work, so that a suspend may come between a request and its reply.
    device.run(
        "while [ ! -e /tmp/enough ]; do guarded /tmp && stranger /tmp/scratch/busy || exit; done \
             & busy=$!
         nap 2; nap 2; touch /tmp/enough; wait $busy",
    )?;
    Ok(())
}

#[test]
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
