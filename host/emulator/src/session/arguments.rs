//! The command lines of a session's QEMU and proxy. Nothing here writes a file or starts a process.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use bartizan_pack::{Domain, Image, System};

use super::disks::Drive;
use super::files::{DEBUG_SOCKET, Media, TOKEN};
use super::options::{Options, Trace};
use crate::network::{self, Network};

const MAX_CHECK_AGE: &str = "--max-check-age";

/// QEMU's arguments, among which are those that give it `media`. The console is on its standard streams.
pub(super) fn qemu(
    system: &System,
    image: &Image,
    media: Media,
    network: Option<&Network>,
    folder: &Path,
    options: &Options,
) -> Result<Vec<OsString>> {
    let mut arguments = words(["-nodefaults", "-no-user-config", "-display", "none"]);
    arguments.extend(words(system.qemu_arguments()));
    arguments.extend(words(image.qemu_arguments()));
    arguments.extend(media.load);
    arguments.extend(words(["-chardev", "stdio,id=console,signal=off"]));
    arguments.extend(words(["-serial", "chardev:console"]));

    let socket = network::escaped(&folder.join(DEBUG_SOCKET).display().to_string());
    let socket = format!("socket,id=debug,path={socket},server=on,wait=off");
    arguments.extend(words(["-chardev", &socket, "-gdb", "chardev:debug"]));

    if let Some(network) = network {
        arguments.extend(words(network.qemu_args()));
    }
    if let Some(drive) = &media.drive {
        arguments.extend(words(disk(system, drive)?));
    }
    if let Some(trace) = &options.trace {
        arguments.extend(words(["-plugin", &tracer(system, image, trace)?]));
    }
    arguments.extend(words(&options.qemu_arguments));
    arguments.extend(words(system.qemu_trailing_arguments()));
    Ok(arguments)
}

fn tracer(system: &System, image: &Image, trace: &Trace) -> Result<String> {
    let placement = &system.layout().domains[trace.domain];
    let name = &placement.name;
    let [ram] = placement.ram[..] else {
        bail!("the RAM of `{name}` is in several pieces, and only one can be traced");
    };
    let escaped = |path: &Path| {
        path.to_str()
            .map(network::escaped)
            .context("QEMU needs a UTF-8 path")
    };
    Ok(format!(
        "file={},trace={},ram={},memory={},tables={},tables_size={},entry={}",
        escaped(&trace.plugin)?,
        escaped(&trace.file)?,
        ram.host.start,
        ram.host.size,
        placement.tables.start,
        placement.tables.size,
        image
            .contents(name)
            .context("the domain was not packed")?
            .entry
    ))
}

fn disk(system: &System, drive: &Drive) -> Result<[String; 4]> {
    let device = system.qemu_disk_device().context("no domain has a disk")?;
    let file = network::escaped(drive.path.to_str().context("QEMU needs a UTF-8 path")?);
    let drive = format!("if=none,id=disk,format={},file={file}", drive.format);
    Ok([
        "-drive".into(),
        drive,
        "-device".into(),
        format!("{device},drive=disk"),
    ])
}

/// The proxy's arguments, other than its keys and its ends of the network.
pub(super) fn proxy(
    system: &System,
    reference: Option<&Path>,
    folder: &Path,
    options: &Options,
) -> Vec<OsString> {
    let mut arguments = options.proxy_arguments.clone();
    // The proxy's default would take a monitor that sleeps long between its checks for a stuck one.
    let monitors = system.monitors().filter_map(Domain::monitor);
    let period = monitors.map(|monitor| monitor.period.as_secs()).max();
    let sets_age = |argument: &OsString| argument.to_string_lossy().starts_with(MAX_CHECK_AGE);
    if let Some(seconds @ 2..) = period
        && !arguments.iter().any(sets_age)
    {
        arguments.push(format!("{MAX_CHECK_AGE}={}s", 2 * seconds + 10).into());
    }
    if let Some(path) = reference {
        arguments.extend(["--reference".into(), path.into()]);
    }
    if options.admin {
        arguments.extend(words(["--admin=127.0.0.1:0", "--token-file"]));
        arguments.push(folder.join(TOKEN).into());
    }
    arguments
}

fn words(words: impl IntoIterator<Item: Into<OsString>>) -> Vec<OsString> {
    words.into_iter().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(period: &str, given: &[&str]) -> Vec<OsString> {
        let text = format!(
            "board = 'qemu-virt'
            domain.linux = {{ role = 'base', kernel = 'debian:6.1', memory = '256MiB', cores = [0] }}
            monitor.kernel = {{ payload = 'kernel-integrity', watch = 'linux', core = 3, period = '{period}' }}"
        );
        let options = Options {
            proxy_arguments: words(given),
            ..Options::default()
        };
        let system = System::parse(&text, "system.toml").unwrap();
        proxy(&system, None, Path::new("/run"), &options)
    }

    #[test]
    fn a_slow_monitor_gets_an_allowance_unless_the_user_sets_one() {
        assert!(proxy_for("1s", &[]).is_empty());
        assert_eq!(proxy_for("30s", &[]), ["--max-check-age=70s"]);
        let own = ["--max-check-age=5s"];
        assert_eq!(proxy_for("30s", &own), own);
    }
}
