//! Talking to sandboxes, and giving them new programs.

use std::fs;

use bartizan_abi::machine::RAM;
use bartizan_harness::{Boot, Machine, Result, binary, elf};
use bartizan_initramfs::File;
use serde_json::json;
use zerocopy::IntoBytes;

use super::{DOMAIN, Manage};

/// Machine code that prints a line and powers off, wherever it lies.
pub fn code_that_prints(line: &str) -> Vec<u8> {
    let mut code = vec![0xD2A1_2000]; // mov x0, #UART
    for byte in line.bytes().chain([b'\n']) {
        code.push(0x5280_0001 | u32::from(byte) << 5); // mov w1, #byte
        code.push(0x3900_0001); // strb w1, [x0]
    }
    code.extend([0x5280_0100, 0x72B0_8000, 0xD400_0002]); // mov w0, #SYSTEM_OFF; hvc #0
    code.as_bytes().to_vec()
}

/// Puts a program of each kind in the base's initramfs.
pub fn add_files(boot: Boot) -> Result<Boot> {
    let image = fs::read(binary("bartizan-sample-sandbox", "sample-sandbox")?)?;
    let files = [
        File::data("/root/raw", code_that_prints("from a raw binary")),
        File::data(
            "/root/elf",
            elf(&code_that_prints("from an ELF file"), RAM + 0x2_0000),
        ),
        File::data("/root/astray", elf(&[0; 4], RAM - 0x1000)),
        File::data("/root/image", image),
    ];
    Ok(boot.initramfs(move |initramfs| initramfs.files.extend(files.clone())))
}

pub fn a_console_shows_output_and_takes_keys(machine: &mut Machine) -> Result<()> {
    machine.domain("start a")?;
    machine.wait_for("[a] ready")?;

    // What came before is shown too, and input may be a pipe.
    machine.run("mkfifo /tmp/keys; exec 3<>/tmp/keys; echo factor 91 >&3")?;
    machine.run(&format!(
        "({DOMAIN} console a </tmp/keys >/tmp/seen 3>&- & echo $! >/tmp/pid)"
    ))?;
    machine.until("grep -q '91: 7 13' /tmp/seen")?;
    assert!(machine.run("cat /tmp/seen")?.starts_with("ready\n"));
    machine.refused("console a", "another process is attached")?;
    machine.refused("console linux", "has no console here")?;
    machine.run("exec 3>&-")?;
    machine.until("[ ! -e /proc/$(cat /tmp/pid) ]")?;

    let settings = machine.run("stty -g")?;
    machine.launch(&format!("{DOMAIN} console a >/tmp/seen"))?;
    machine.expect("Ctrl-] detaches")?;
    // Ctrl-C is the sandbox's, and does not end the command.
    machine.send("\x03\recho typed\r")?;
    machine.expect("[a] typed")?;
    machine.send("\x1d")?;
    assert_eq!(machine.run("stty -g")?, settings);
    machine.domain("stop a").map(drop)
}

pub fn each_kind_of_file_loads(machine: &mut Machine) -> Result<()> {
    machine.domain("start b")?;
    machine.refused("load b /root/raw", "`stop b` first")?;
    machine.count("b")?;
    machine.domain("stop b")?;
    machine.refused("load b /root/absent", "No such file")?;
    machine.refused("load b /root/astray", "has room from 0x40000000")?;
    machine.refused("load b /bin/busybox", "has room from")?;
    machine.refused("load linux /root/raw", "not a sandbox")?;
    assert_eq!(machine.entry("b")?["state"], "suspended");

    for (file, line) in [
        ("raw --address 0x40001000", "a raw binary"),
        ("elf", "an ELF file"),
    ] {
        machine.domain(&format!("load b /root/{file} && {DOMAIN} start b"))?;
        machine.expect(&format!("[b] from {line}"))?;
        machine.expect("[hv] b powered off")?;
        machine.refused("start b", "`restart b`")?;
        machine.domain("stop b")?;
    }
    machine.run(&format!(
        "gzip </root/image | {DOMAIN} load b /dev/stdin && {DOMAIN} start b"
    ))?;
    assert_eq!(machine.ask("b", "factor 12")?, "12: 2 2 3");
    machine.domain("stop b").map(drop)
}

pub fn a_channel_outlives_either_end(machine: &mut Machine) -> Result<()> {
    // A request waits while the sandbox has no core, and `read -t` polls.
    machine.run("exec 3<>/dev/bartizan/channel.a; echo echo waited >&3; ! read -t 0 <&3")?;
    machine.domain("start a")?;
    assert_eq!(
        machine.run("read -t 100 answer <&3; echo $answer")?,
        "waited"
    );

    // More than the rings and every buffer on the way can hold.
    machine.run("seq -w 100 | sed s/.*/\\&$(printf %0200d 7)/ >/tmp/part; cat /tmp/part /tmp/part >/tmp/sent")?;
    machine.run("(sed 's/^/echo /' /tmp/sent >&3 &); head -n 200 <&3 | cmp - /tmp/sent")?;

    let boots = machine.entry("a")?["boots"].as_u64().unwrap_or(0);
    let readied = machine.console().matches("[a] ready").count();
    machine.domain("restart a")?;
    machine.wait_until("a new boot", |transcript| {
        transcript
            .console()
            .matches("[a] ready")
            .nth(readied)
            .map(drop)
    })?;
    assert_eq!(
        machine.run("echo echo same file >&3; head -n 1 <&3")?,
        "same file"
    );

    let count = machine.count("a")?;
    machine.launch("reboot -f")?;
    machine.expect("[hv] linux restarting")?;
    machine.wait_for_shell()?;
    assert_eq!(machine.online()?, "0-1");
    assert!(machine.count("a")? > count);
    assert_eq!(machine.entry("a")?["boots"], json!(boots + 1));
    machine.domain("stop a")?;
    assert_eq!(machine.online()?, "0-2");
    Ok(())
}
