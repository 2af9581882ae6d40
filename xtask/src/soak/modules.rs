//! Hundreds of Debian's modules are loaded at once, and each must be found to match its file.
//!
//! So must one of the user's own. Each boot ends with a module that is in no file, so that silence
//! cannot come from a monitor that has lost its way.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bartizan_fetch::linux::Kernel;
use bartizan_harness::{Boot, Machine, modules};
use bartizan_initramfs::File;
use bartizan_process::progress;

const TIMEOUT: Duration = Duration::from_secs(900);

/// An early Cortex-A53, for which Linux works around erratum 843419 as it loads a module.
const WITH_ERRATUM: &str = "cortex-a53,midr=0x410fd033";
/// The kernel, the CPU and the monitor's memory. The last has too little to copy all that is loaded.
const SETUPS: [(&str, &str, u32); 5] = [
    ("6.1", "cortex-a72", 128),
    ("6.12", "max,pauth-impdef=on", 128),
    ("6.12", WITH_ERRATUM, 128),
    ("stable-backports", "cortex-a72", 128),
    ("5.10", WITH_ERRATUM, 44),
];
/// One module in so many is loaded. Each boot and each round starts at another.
const STRIDE: usize = 25;
/// These are large, or have assembly, per-CPU variables or tables that few others have.
const ALWAYS: [&str; 7] = [
    "/arch/",
    "/ext4.",
    "/btrfs.",
    "/xfs.",
    "/nf_tables.",
    "/sunrpc.",
    "/mac80211.",
];
/// These set to work as soon as they are loaded.
const NEVER: [&str; 6] = ["test", "torture", "scale", "inject", "tcrypt", "bench"];

/// Tries the kernels `named`, or else all.
pub fn run(rounds: u32, named: &[String]) -> Result<()> {
    let setups = SETUPS.iter().cycle().take(rounds as usize * SETUPS.len());
    for (boot, &(series, cpu, memory)) in setups.enumerate() {
        if named.is_empty() || named.iter().any(|name| name == series) {
            progress("Loading", format!("the modules of {series} on {cpu}"));
            load_many(series, cpu, memory, boot % STRIDE)?;
        }
    }
    Ok(())
}

fn load_many(series: &str, cpu: &str, memory: u32, first: usize) -> Result<()> {
    let kernel = Kernel::debian(series)?;
    let all = modules::under(&kernel.modules)?.into_iter().enumerate();
    let names = Vec::from_iter(all.filter_map(|(index, path)| {
        let path = path.strip_prefix(&kernel.modules).ok()?.to_str()?;
        let has_any = |words: &[&str]| words.iter().any(|word| path.contains(word));
        let name = Path::new(path).file_prefix()?.to_str()?.to_owned();
        ((index % STRIDE == first || has_any(&ALWAYS)) && !has_any(&NEVER)).then_some(name)
    }));
    let folder = tempfile::tempdir()?;
    let named = folder.path().join("own.ko");
    fs::write(&named, modules::dummy_with(&kernel, "dummy", "named")?)?;
    let files = [
        File::data("/own.ko", fs::read(&named)?),
        File::data("/odd1.ko", modules::dummy_with(&kernel, "dummy", "odd_1")?),
        File::data("/odd2.ko", modules::dummy_with(&kernel, "dummy", "odd_2")?),
        File::data("/names", names.join("\n")),
    ];
    let boot = Boot::new(&format!(
        "memory = '2GiB'\n\
         [domain.linux]\nrole = 'base'\nkernel = 'debian:{series}'\nmemory = '1GiB'\ncores = [0]\n\
         [monitor.kernel]\npayload = 'kernel-integrity'\nwatch = 'linux'\ncore = 3\n\
         period = '10s'\ntime_limit = '10min'\nmemory = '{memory}MiB'\nmodule_files = {named:?}"
    ));
    let boot = boot.gic(3).cpu(cpu).long_timeouts().quiet();
    let boot = boot.initramfs(move |initramfs| {
        initramfs.files.extend(files.clone());
        initramfs.carry.extend(names.clone());
    });
    let mut machine = boot.deadline(2 * TIMEOUT.as_secs()).start()?;
    machine.timeout = TIMEOUT;
    load(&mut machine, cpu == WITH_ERRATUM)
        .with_context(|| format!("{series}:\n{}", machine.transcript().tail(60)))
}

fn load(machine: &mut Machine, has_erratum: bool) -> Result<()> {
    machine.wait_for_proxy("admitted")?;
    let says_so = machine.run("dmesg | grep 843419; true")?.contains("843419");
    ensure!(says_so == has_erratum, "Linux disagrees about the erratum");
    machine.run("dmesg -n 1; insmod /own.ko")?;
    // A driver may refuse to start without its hardware.
    machine.run("for name in $(cat /names); do modprobe $name 2>/dev/null; done; true")?;
    let loaded: u32 = machine.run("wc -l </proc/modules")?.parse()?;
    ensure!(loaded > 200, "only {loaded} modules have loaded");

    // The sweep that finds the first has all the others in view, and has ended by the second.
    for number in 1..=2 {
        machine.run(&format!("insmod /odd{number}.ko"))?;
        machine.wait_for(&format!("(odd_{number}: the boot image knows no module"))?;
    }
    let console = machine.console();
    let findings = console.lines().filter(|line| line.contains("finding: "));
    let others = Vec::from_iter(findings.filter(|line| !line.contains("(odd_")));
    ensure!(others.is_empty(), "false alarms:\n{}", others.join("\n"));
    let uncopied = console.matches("no room to copy").count();
    progress(
        "Matched",
        format!("{loaded} modules, at least {uncopied} of them without a copy"),
    );
    Ok(())
}
