//! Every way to run a file's code, each with a file that is listed and with one that is not.

use std::fs;

use bartizan_harness::{Result, workload};
use bartizan_initramfs::{File, Initramfs};
use bartizan_workspace as workspace;
use serde_json::json;

use crate::device::Device;

/// A name, the listed file, and commands that print `RAN` if the code of the file `$p` has run.
/// `$known` is the listed file. The commands start in an empty folder.
type Way = (&'static str, &'static str, &'static str);

const PROGRAM: &str = "/bin/ways";
const SCRIPT: &str = "/bin/script";
const MODULE: &str = "$(find /lib/modules -name dummy.ko)";

/// What either kind of hook sees.
#[rustfmt::skip]
pub const WAYS: &[Way] = &[
    ("a program", PROGRAM, "cp $p x; ./x"),
    ("a script", SCRIPT, "cp $p x; ./x"),
    ("a script's interpreter", PROGRAM, "cp $p /bin/interpreter; /bin/interpreted"),
    ("a deleted file", PROGRAM, "cp $p x; exec 7<x; rm x; /proc/self/fd/7"),
    ("the loader", "/bin/kexec", "cp $p x; /lib/ld-linux-aarch64.so.1 ./x --version && echo RAN"),
    ("a library", "/lib/libc.so.6", "cp $p libc.so.6; LD_LIBRARY_PATH=. /bin/kexec --version && echo RAN"),
    ("a mapping", SCRIPT, "cp $p x; ways map x"),
    ("a memfd", PROGRAM, "ways memfd $p"),
    ("a private tmpfs", PROGRAM, "unshare -Urm sh -c \"mkdir m; mount -t tmpfs t m; cp $p m/x; m/x\""),
    ("a private overlay", PROGRAM, "cp $p x; unshare -m sh -c '. /bin/overlay; m/x'"),
    ("FUSE", PROGRAM, "mkdir l m; cp $p l/x; bindfs l m; m/x; umount m"),
    ("a container", PROGRAM, "mkdir -p root/dev; cp $p root/x; cp /root/config.json .
        crun --cgroup-manager=disabled run --no-pivot --no-new-keyring box </dev/null"),
    ("a path that is too long", PROGRAM, "d=$(printf %0250d 0)
        mkdir -p $d/$d; cp $p $d/$d/x; $d/$d/x"),
    ("a module by another name", MODULE, "cp $p notes.txt; insmod notes.txt && rmmod dummy && echo RAN"),
    ("a rewritten file", PROGRAM, "cp $known x; warm ./x; cat $p 1<>x; ./x"),
    ("a file that keeps its time", PROGRAM, "cp $known x; touch -r $known x; warm ./x
        cat $p 1<>x; touch -r $known x; ./x"),
];

/// What only the LSM's hooks see.
#[rustfmt::skip]
pub const LSM_WAYS: &[Way] = &[
    // Linux 6.1's IMA compares the layer's `i_version` with the overlay's own, so it notices by chance.
    ("a rewritten layer", PROGRAM, "cp $known x; . /bin/overlay; warm m/x; cat $p 1<>l/x; m/x; umount m"),
    ("a rewritten memfd", PROGRAM, "ways memfd $known $p"),
    ("a file rewritten through a mapping", PROGRAM, "cp $known x; warm ./x; ways poke $p x; ./x"),
    ("a file rewritten under FUSE", PROGRAM, "mkdir l m; cp $known l/x; bindfs -o attr_timeout=999 l m
        warm m/x; cat $p 1<>l/x; m/x; umount m"),
    ("mprotect", SCRIPT, "cp $p x; [ $p != $known ] || warm ./x; ways protect x"),
    ("mprotect after a try to run it", SCRIPT, "cp $p x; warm ./x; ways protect x"),
    ("mprotect after a rewrite", SCRIPT, "cp $known x; warm ./x
        [ $p = $known ] || cat $p 1<>x; ways protect x"),
    ("a module in memory", MODULE, "ways module $p >/dev/null && rmmod dummy && echo RAN"),
];

const FUNCTIONS: &str = r#"
modprobe overlay; modprobe fuse; mkdir -p /ways; mount -t cgroup2 none /sys/fs/cgroup
# Runs a program so that its digest is kept. Only a change that is over 100 s old is sure to count as past.
warm() { date -s @$(($(date +%s) + 200)) >/dev/null; $1 >/dev/null; $1 >/dev/null; }
# Copies a file, with two digits of its own in place of the last two bytes. No loader reads those.
alter() { cp $1 $2; printf %02d $3 | dd of=$2 bs=1 seek=$(($(wc -c <$1) - 2)) conv=notrunc 2>/dev/null; }
"#;
/// Moves the file `x` into a lower layer, and mounts an overlay of that at `m`.
const OVERLAY: &str =
    "mkdir l u w m; mv x l; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w o m";

/// A change to an initramfs that adds what the ways need.
pub fn equipment() -> Result<impl Fn(&mut Initramfs) + Send + Sync + 'static> {
    let container = json!({
        "ociVersion": "1.0.0",
        "process": { "args": ["/x"], "cwd": "/" },
        "root": { "path": "root" },
        "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }],
        "linux": { "namespaces": [{ "type": "mount" }, { "type": "pid" }] },
    });
    let mut files = vec![
        File::program(
            PROGRAM,
            fs::read(workspace::build("bartizan-loads", "ways")?)?,
        ),
        File::program(SCRIPT, "#!/bin/sh\necho RAN\n# .."),
        File::program("/bin/interpreted", "#!/bin/interpreter --\n"),
        File::data("/bin/overlay", OVERLAY),
        File::data("/root/config.json", container.to_string()),
    ];
    files.extend(workload::debian_programs(&[
        ("kexec-tools", "sbin/kexec"),
        ("crun", "usr/bin/crun"),
        ("bindfs", "usr/bin/bindfs"),
    ])?);
    Ok(move |initramfs: &mut Initramfs| {
        initramfs.files.extend(files.clone());
        (initramfs.carry).extend(["dummy", "overlay", "fuse"].map(String::from));
    })
}

/// Runs the listed file in each of `ways`.
pub fn run_listed(device: &mut Device, ways: &[Way]) -> Result<()> {
    device.run(FUNCTIONS)?;
    let mut wrong = Vec::new();
    for (name, known, commands) in ways {
        let said = attempt(device, &format!("known={known}; p=$known"), commands)?;
        wrong.extend((!said.contains("RAN")).then_some((name, said)));
    }
    assert_eq!(wrong, []);
    Ok(())
}

/// Tries an altered file in each of `ways`, and returns each way's name and that file's digest.
pub fn try_unlisted(
    device: &mut Device,
    ways: &[Way],
    is_refused: bool,
) -> Result<Vec<(&'static str, String)>> {
    let mut tried = Vec::new();
    let mut wrong = Vec::new();
    for (number, &(name, known, commands)) in ways.iter().enumerate() {
        let files = format!("known={known}; p=/ways/p; alter $known $p {number}; sha256sum $p");
        let said = attempt(device, &files, commands)?;
        tried.push((name, said[..64].to_owned()));
        wrong.extend((said.contains("RAN") == is_refused).then_some((name, said)));
    }
    assert_eq!(wrong, []);
    Ok(tried)
}

fn attempt(device: &mut Device, files: &str, commands: &str) -> Result<String> {
    let script =
        format!("(cd $(mktemp -d /ways/XXXXXX); {files}; {commands}) 2>&1; rm -rf /ways/*");
    Ok(device.shell(&script)?.text)
}
