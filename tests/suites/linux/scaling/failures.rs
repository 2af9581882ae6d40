//! Requests that cannot be met, that collide, or that break off.

use bartizan_harness::{Machine, Result};
use serde_json::json;

use super::{CPUS, DOMAIN, Manage};
use crate::device::MONITOR_CORE;

/// Exists while the agent moves CPU 2.
const NOTE: &str = "/run/bartizan/owed-cpu2";

pub fn an_impossible_request_changes_nothing(machine: &mut Machine) -> Result<()> {
    // Linux logs each CPU that it unplugs.
    let unplugged = "dmesg | grep -c 'CPU. killed'";
    machine.domain("start a")?;
    let before = machine.run(unplugged)?;
    for (command, cause) in [
        ("start nobody", "no domain `nobody`"),
        ("stop kernel", "not a sandbox"),
        ("start a", "as many cores as it can use"),
        (
            &format!("start b --core {MONITOR_CORE}"),
            "not one of the base's",
        ),
        (
            &format!("switch b --core {MONITOR_CORE}"),
            "no other sandbox has",
        ),
        ("start b --core 0", "keeps its first core"),
        ("start b --core 2", "lent already"),
        ("stop b", "stopped already"),
        ("auto --min 1 --keep 2", "need 4 cores"),
    ] {
        machine.refused(command, cause)?;
    }
    assert_eq!(machine.run(unplugged)?, before);
    assert_eq!(machine.online()?, "0-1");

    // A CPU that the user took offline is not the agent's to lend, or to bring back.
    machine.run(&format!("echo 0 >{CPUS}/cpu1/online"))?;
    machine.refused("start b", "no core to spare")?;
    assert_eq!(machine.ask("a", "echo unharmed")?, "unharmed");
    machine.domain("stop a")?;
    assert_eq!(machine.online()?, "0,2");
    machine
        .run(&format!("echo 1 >{CPUS}/cpu1/online"))
        .map(drop)
}

pub fn concurrent_commands_queue(machine: &mut Machine) -> Result<()> {
    for (verb, online) in [("start", "0"), ("stop", "0-2")] {
        machine.run(&format!(
            "(for command in '{verb} a' '{verb} b' list '{verb} a' '{verb} b' list; do \
               ({DOMAIN} $command >/dev/null 2>>/tmp/{verb}.errors; echo $? >>/tmp/{verb}) & \
             done; wait)"
        ))?;
        // Whichever of each pair comes second finds the work done.
        let statuses = machine.run(&format!("sort /tmp/{verb} | xargs"))?;
        assert_eq!(statuses, "0 0 0 0 1 1");
        assert_eq!(
            machine.run(&format!("grep -c already /tmp/{verb}.errors"))?,
            "2"
        );
        assert_eq!(machine.online()?, online);
    }
    Ok(())
}

pub fn a_killed_agent_loses_no_core(machine: &mut Machine) -> Result<()> {
    // A pipe in place of the CPU's switch holds the agent between the hypervisor and Linux.
    machine.domain("start a")?;
    machine.run(&format!(
        "mkfifo /tmp/trap; mount --bind /tmp/trap {CPUS}/cpu2/online; \
         ({DOMAIN} stop a & until grep -qE 'partner|fifo' /proc/$!/wchan; do usleep 10000; done; \
          kill -9 $!; wait); umount {CPUS}/cpu2/online"
    ))?;
    assert_eq!(machine.online()?, "0-1");
    assert!(machine.domain("list")?.contains("core 2 was stranded"));
    assert_eq!(machine.online()?, "0-2");

    // These die wherever they have got to, which is mostly inside Linux's hotplug.
    let kill = |command: &str| {
        format!(
            "rm -f /tmp/said; ({DOMAIN} {command} >/tmp/said 2>&1 & \
             until [ -e {NOTE} -o -s /tmp/said ]; do :; done; usleep 2000; kill -9 $!; wait); \
             {DOMAIN} list >/dev/null"
        )
    };
    for command in ["start a", "start a", "stop a", "start a", "stop a"] {
        machine.run(&kill(command))?;
        let is_lent = machine.entry("a")?["cores"] == json!([2]);
        assert_eq!(machine.online()?, if is_lent { "0-1" } else { "0-2" });
    }
    machine.shell(&format!("{DOMAIN} stop a"))?;

    // A note left by a kill just after the CPU came back does not undo the user's own hotplug.
    machine.run(&format!(
        "{DOMAIN} start a && awk 'NR > 1 {{ sum += $4 }} END {{ printf \"%d\", sum }}' /proc/softirqs >/tmp/note && \
         {DOMAIN} stop a && cp /tmp/note {NOTE} && echo 0 >{CPUS}/cpu2/online"
    ))?;
    assert!(machine.domain("list")?.contains("offline"));
    assert_eq!(machine.online()?, "0-1");
    machine
        .run(&format!("echo 1 >{CPUS}/cpu2/online"))
        .map(drop)
}

pub fn failed_hotplug_loses_no_core(machine: &mut Machine) -> Result<()> {
    // Linux's own fault injection fails one step of the CPU's next hotplug, half-way through.
    let spoil = format!(
        "awk -F: '/ workqueue:online/ {{ print $1 + 0 }}' {CPUS}/hotplug/states >{CPUS}/cpu2/hotplug/fail"
    );
    machine.run(&spoil)?;
    machine.refused("start a", "cannot take CPU 2 offline")?;
    assert_eq!(machine.online()?, "0-2");

    machine.domain("start a")?;
    assert_eq!(machine.ask("a", "echo again")?, "again");
    machine.run(&spoil)?;
    machine.refused("stop a", "cannot take CPU 2 online")?;
    assert!(machine.domain("list")?.contains("is back online"));
    assert_eq!(machine.online()?, "0-2");
    Ok(())
}
