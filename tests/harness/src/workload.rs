//! The work of a healthy Linux that most resembles tampering, for tests and soaks alike.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result, ensure};
use bartizan_fetch::debian;
use bartizan_initramfs::{File, Initramfs};
use bartizan_workspace as workspace;
use object::read::elf::{Dyn, ElfFile64};
use object::{Endianness, elf};

use crate::Machine;

/// Where the script mounts tracefs.
pub const TRACING: &str = "/sys/kernel/tracing";

/// `load ROUNDS NAME...` repeats each of the named jobs, all at once, and prints if any fails.
/// Whichever jobs are left end their rounds once `/tmp/stop` exists.
const SCRIPT: &str = r#"#!/bin/sh
tracing=/sys/kernel/tracing
[ -e $tracing/trace ] || mount -t tracefs tracefs $tracing

flip() { echo $2 >$1 && echo $3 >$1; }
cycle() { modprobe "$@" && usleep $((RANDOM * 4)) && rmmod $1; }

hotplug() { flip /sys/devices/system/cpu/cpu2/online 0 1; }
static_keys() { flip /proc/sys/kernel/sched_schedstats 1 0; }
tracepoints() { flip $tracing/events/sched/sched_switch/enable 1 0; }
module() { cycle dummy; }
other_module() { cycle veth; }
bpf() { cycle test_bpf test_suite=test_bpf test_range=1,3; }
# With a second program on its hook, Linux swaps one trampoline for another.
lsm() { attach lsm bpf_lsm_file_open 900 & attach lsm bpf_lsm_file_open 300 && wait $!; }
# Threads come from membarrier: 0.15's pthread stressor can crash as it exits, with no hypervisor too.
stress() {
    stress-ng -v --temp-path /tmp --timeout 1 --fork 1 --zombie 1 --zombie-max 16 --membarrier 1 \
        --seccomp 1
}
kprobes() {
    echo 'p:probe do_sys_openat2' >$tracing/kprobe_events &&
        flip $tracing/events/kprobes/probe/enable 1 0 && : >$tracing/kprobe_events
}
function_tracing() {
    echo 'vfs_* *:mod:virtio_net' | tr ' ' '\n' >$tracing/set_ftrace_filter &&
        flip $tracing/current_tracer function nop &&
        flip $tracing/current_tracer function_graph nop
}

rounds=$1
shift
for job; do
    round=0
    while [ $((round += 1)) -le $rounds ] && [ ! -e /tmp/stop ]; do
        $job >/tmp/$job.log 2>&1 || { echo "$job failed: status $?"; cat /tmp/$job.log; break; }
    done &
done
wait
"#;

/// The jobs that need no more than the default permissions.
pub const ORDINARY: &str = "hotplug static_keys tracepoints module other_module bpf stress";
/// One more such job, for a kernel that can attach BPF LSM programs.
pub const LSM: &str = "lsm";
/// Those that need more.
pub const HOOKS: &str = "kprobes function_tracing";

/// A change to an initramfs that adds what [`run`] needs.
pub fn equipment() -> Result<impl Fn(&mut Initramfs) + Send + Sync + 'static> {
    let mut files = debian_program("stress-ng", "usr/bin/stress-ng")?;
    files.push(File::program("/bin/load", SCRIPT));
    let attach = fs::read(workspace::build("bartizan-loads", "attach")?)?;
    files.push(File::program("/bin/attach", attach));
    Ok(move |initramfs: &mut Initramfs| {
        initramfs.files.extend(files.clone());
        initramfs
            .carry
            .extend(["dummy", "veth", "test_bpf"].map(String::from));
    })
}

/// The `kexec` program and its libraries.
pub fn kexec() -> Result<Vec<File>> {
    debian_program("kexec-tools", "sbin/kexec")
}

/// Repeats each of `jobs`, all at once.
pub fn run(machine: &mut Machine, rounds: u32, jobs: &str) -> Result<()> {
    machine.run("dmesg -n 3")?;
    let output = machine.run(&format!("load {rounds} {jobs}"))?;
    ensure!(!output.contains("failed:"), "{output}");
    Ok(())
}

/// Likewise, for a time by Linux's clock.
pub fn run_for(machine: &mut Machine, seconds: u32, jobs: &str) -> Result<()> {
    machine.run(&format!("(sleep {seconds} && touch /tmp/stop &)"))?;
    run(machine, u32::MAX, jobs)?;
    machine.run("rm /tmp/stop").map(drop)
}

/// The program at `path` in a Debian package, for `/bin`, and the libraries that it links.
pub fn debian_program(package: &str, path: &str) -> Result<Vec<File>> {
    debian_programs(&[(package, path)])
}

/// Likewise for several, with each library once.
pub fn debian_programs(programs: &[(&str, &str)]) -> Result<Vec<File>> {
    let mut seen = BTreeSet::new();
    let mut files = Vec::new();
    for (package, path) in programs {
        let root = debian::package_with_dependencies(package)?;
        let program = fs::read(root.join(path))?;
        let mut wanted = libraries(&program)?;
        let name = path.rsplit('/').next().unwrap_or(path);
        files.push(File::program(format!("/bin/{name}"), program));
        while let Some(name) = wanted.pop() {
            if seen.insert(name.clone()) {
                let read = |folder| fs::read(root.join(folder).join(&name)).ok();
                let library =
                    read("lib/aarch64-linux-gnu").or_else(|| read("usr/lib/aarch64-linux-gnu"));
                let library = library.with_context(|| format!("{package} comes without {name}"))?;
                wanted.extend(libraries(&library)?);
                files.push(File::program(format!("/lib/{name}"), library));
            }
        }
    }
    Ok(files)
}

fn libraries(file: &[u8]) -> Result<Vec<String>> {
    let elf = ElfFile64::<Endianness>::parse(file)?;
    let sections = elf.elf_section_table();
    let endian = elf.endian();
    let (entries, link) = sections
        .dynamic(endian, file)?
        .context("it is not dynamically linked")?;
    let strings = sections.strings(endian, file, link)?;
    let needed = entries
        .iter()
        .filter(|entry| entry.d_tag(endian) == elf::DT_NEEDED);
    needed
        .map(|entry| Ok(str::from_utf8(entry.string(endian, strings)?)?.to_owned()))
        .collect()
}
