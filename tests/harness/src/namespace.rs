//! Runs a test or a benchmark in network and mount namespaces of its own, which takes root.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use bartizan_fetch::host;
use bartizan_process::command;

use crate::proxy::eventually;

/// Set in a process that is inside.
const INSIDE: &str = "BARTIZAN_IN_NAMESPACE";

/// Whether this process is in such namespaces.
pub fn is_inside() -> bool {
    env::var_os(INSIDE).is_some()
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args(["--net", "--mount"]);
    command
}

/// A command that runs `program` inside, with `ip`, `nft` and `wg` on its path.
pub fn enter(program: &Path) -> Result<Command> {
    // The root of a user namespace would not do: it may not load the kernel gate's eBPF programs.
    let mut probe = unshare();
    command::output(probe.arg("true")).context("making namespaces takes root")?;
    let mut again = unshare();
    again.arg(program).env(INSIDE, "1");

    // Nothing can be fetched from inside.
    let tools = [
        host::tool("ip", "iproute2")?,
        host::tool("nft", "nftables")?,
        host::tool("wg", "wireguard-tools")?,
    ];
    let folders = tools
        .iter()
        .filter_map(|tool| Path::new(tool.get_program()).parent().map(Path::to_owned));
    let path = env::var_os("PATH").unwrap_or_default();
    again.env(
        "PATH",
        env::join_paths(env::split_paths(&path).chain(folders))?,
    );
    let libraries = tools
        .iter()
        .flat_map(Command::get_envs)
        .filter_map(|(_, value)| value);
    again.env(
        "LD_LIBRARY_PATH",
        Vec::from_iter(libraries).join(OsStr::new(":")),
    );
    Ok(again)
}

/// Runs the calling test's `body` inside, after `prepare` has fetched what it needs and returned
/// whatever is to be held meanwhile.
pub fn test<T>(
    prepare: impl FnOnce() -> Result<T>,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if is_inside() {
        ip("link set lo up")?;
        return body();
    }
    let name = thread::current()
        .name()
        .context("a test's thread has its name")?
        .to_owned();
    let mut again = enter(&env::current_exe()?).with_context(|| {
        format!(
            "this test cannot run here: run it as root, \
             or leave it out with `cargo test -- --skip {name}`"
        )
    })?;
    let _held = prepare()?;
    let output = again
        .args(["--include-ignored", "--exact", &name])
        .output()?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(
        output.status.success() && said.contains("1 passed"),
        "inside its namespaces:\n{said}"
    );
    Ok(())
}

/// Runs `ip` for each of these commands, which semicolons separate.
pub fn ip(commands: &str) -> Result<()> {
    ensure!(is_inside(), "this would change the host's own network");
    commands.split(';').try_for_each(|words| {
        command::output(Command::new("ip").args(words.split_whitespace())).map(drop)
    })
}

/// Runs `tc`. In `words`, an underscore stands for a space inside an argument.
pub fn tc(words: &str) -> Result<()> {
    ensure!(is_inside(), "this would change the host's own network");
    let arguments = words.split(' ').map(|word| word.replace('_', " "));
    command::output(Command::new("tc").args(arguments)).map(drop)
}

/// Runs `nft`, and returns what it prints.
pub fn nft(script: &str) -> Result<String> {
    ensure!(is_inside(), "this would change the host's own firewall");
    command::output(Command::new("nft").arg(script))
}

/// Makes the bridge `br0`, with a port of each name. A port's far end, `NAME-end`, stands for
/// whatever is plugged into it.
pub fn bridge(ports: &[&str]) -> Result<()> {
    ensure!(is_inside(), "this would change the host's own network");
    // Otherwise each end would send solicitations of its own. A kernel without IPv6 has no such file.
    let setting = Path::new("/proc/sys/net/ipv6/conf/default/disable_ipv6");
    if setting.exists() {
        std::fs::write(setting, "1").context("cannot turn IPv6 off")?;
    }
    ip("link add br0 type bridge mcast_snooping 0; link set br0 up")?;
    ports.iter().try_for_each(|port| {
        ip(&format!("link add {port} type veth peer name {port}-end; link set {port} master br0 up; link set {port}-end up"))
    })?;
    settle()
}

/// Waits until each interface with a carrier sends, and its bridge forwards for it. The kernel sees
/// to that a moment after the command that brought it up.
pub fn settle() -> Result<()> {
    eventually("the links to come up", || {
        let links = command::output(Command::new("ip").args(["-details", "-oneline", "link"]))?;
        let is_pending = |link: &str| {
            link.contains("LOWER_UP")
                && (link.contains("state DOWN")
                    || link.contains("state LOWERLAYERDOWN")
                    || link.contains("state disabled"))
        };
        Ok((!links.lines().any(is_pending)).then_some(()))
    })
}
