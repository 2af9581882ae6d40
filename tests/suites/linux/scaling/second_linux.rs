//! Growing and shrinking: a second stock Linux by command, and the base by its load.

use bartizan_harness::{Machine, Result};
use serde_json::json;

use super::{DOMAIN, Manage, online_is};

pub const TABLES: &str = "
    [domain.guest]
    kernel = 'debian:6.1'
    memory = '128MiB'
    [channel.guest]
    between = ['linux', 'guest']
";

/// Runs `script` in the guest's shell, which reads from the channel, and returns its one line.
fn in_guest(machine: &mut Machine, script: &str) -> Result<String> {
    machine.ask("guest", &format!("'{script}'"))
}

/// Waits until the guest has exactly `cpus` online, and runs a process on the last of them.
fn expect_cpus(machine: &mut Machine, cpus: &str, last: u32) -> Result<()> {
    let condition = online_is(cpus);
    let mask = 1 << last;
    let script = format!(
        r#"until {condition}; do usleep 20000; done; taskset {mask} cut -d " " -f 39 /proc/self/stat"#
    );
    assert_eq!(in_guest(machine, &script)?, last.to_string());
    Ok(())
}

pub fn it_grows_and_shrinks(machine: &mut Machine) -> Result<()> {
    machine.domain("start guest")?;
    machine.wait_until("the guest's prompt", |transcript| {
        transcript
            .console()
            .contains("[guest] linux#")
            .then_some(())
    })?;
    let shell = r#"while read -r l; do eval "$l"; done <>/dev/bartizan/channel.guest >&0 2>&0"#;
    machine.run(&format!("echo '{shell}' >/dev/bartizan/console.guest"))?;
    expect_cpus(machine, "0", 0)?;
    machine.domain("start guest")?;
    expect_cpus(machine, "0-1", 1)?;
    assert_eq!(machine.online()?, "0");
    machine.refused("start a", "no core to spare")?;

    // It can use the control port, which its init listens on, but only to see itself.
    let script = format!("{DOMAIN} list | grep -cw -e running -e suspended");
    assert_eq!(in_guest(machine, &script)?, "1");
    assert!(in_guest(machine, &format!("{DOMAIN} stop guest"))?.contains("only the base"));

    // It loses the core that it booted on.
    machine.domain("switch a --core 2")?;
    expect_cpus(machine, "0", 0)?;
    machine.domain("switch guest")?;
    expect_cpus(machine, "0-1", 1)?;

    // Stopped with two CPUs online, it resumes on one core.
    machine.domain("stop guest")?;
    assert_eq!(machine.online()?, "0-2");
    machine.domain("start guest")?;
    expect_cpus(machine, "0", 0)?;
    assert_eq!(in_guest(machine, "dmesg | grep -cE \"WARNING|Oops\"")?, "0");
    assert_eq!(machine.entry("guest")?["boots"], 1);
    machine.domain("stop guest").map(drop)
}

pub fn auto_follows_the_load(machine: &mut Machine) -> Result<()> {
    // The shell waits on `auto`'s own lines, because polling would be a load.
    machine.run(&format!(
        "mkfifo /tmp/moves; exec 4<>/tmp/moves; \
         ({DOMAIN} auto --period 0.1 --keep 2 --low 70 a b 2>&4 & echo $! >/tmp/pid)"
    ))?;
    let next_move = "read -r line <&4; echo $line";
    assert!(machine.run(next_move)?.contains("core 2: linux -> "));
    assert_eq!(machine.online()?, "0-1");

    machine.run("for job in 1 2 3; do (sh -c 'while :; do :; done' & echo $! >>/tmp/pid); done")?;
    machine.until(&online_is("0-2"))?;
    assert!(machine.run(next_move)?.contains(" -> linux"));
    machine.run("kill $(cat /tmp/pid)")?;
    assert_eq!(machine.entry("linux")?["cores"], json!([0, 1, 2]));
    Ok(())
}
