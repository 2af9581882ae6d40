//! One console shared by domains that cannot hold up, or pass for, one another.

use std::fs;
use std::path::Path;

use bartizan_harness::{Boot, Result};

use crate::rig::{Rig, domain, lines_of};

for_each_gic![what_is_typed_reaches_its_domain_alone];

fn what_is_typed_reaches_its_domain_alone(gic: u32) -> Result<()> {
    let system = domain("subject", &[1], "", "")? + &domain("other", &[0], "", "")?;
    let mut rig = Rig::start(Boot::new(&system).gic(gic))?;
    rig.machine.wait_for("[other] ready")?;
    rig.reply()?;
    // Far more than a FIFO holds, at once.
    let text: String = (0..300).map(|number| number.to_string()).collect();
    let said = rig.run_quietly(&format!("echo {text}"))?;
    assert_eq!(said, text + "ready");
    assert!(lines_of(rig.machine.console(), "other").eq(["ready"]));
    Ok(())
}

#[test]
fn a_flood_or_an_unfinished_line_holds_up_nobody() -> Result<()> {
    // The flood comes from the core that serves the console.
    let system = [
        domain("subject", &[1], "", "")?,
        domain("flooder", &[0], "flood", "")?,
        domain(
            "mumbler",
            &[2],
            &format!("print {}; sleep", hex::encode("um")),
            "",
        )?,
        domain("witness", &[3], "witness", "")?,
    ];
    let mut rig = Rig::start(Boot::new(&system.concat()))?;
    rig.machine.wait_for("[flooder] flood")?;
    rig.reply()?;
    for number in 0..10 {
        let reply = rig.run(&format!("echo line {number}"))?;
        assert_eq!(reply.said, format!("line {number}ready"));
        for line in reply.hypervisor {
            let is_expected = line.ends_with(" started") || line.starts_with("flooder lost ");
            assert!(is_expected, "{line}");
        }
    }
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}

#[test]
fn the_bases_unfinished_line_is_shown_and_holds_up_nobody() -> Result<()> {
    let prompt = format!("print {}; sleep", hex::encode("prompt> "));
    let system = domain("subject", &[0], &prompt, "role = 'base'\ndevices = []")?
        + &domain("witness", &[1], "witness", "")?;
    let mut rig = Rig::start(Boot::new(&system))?;
    rig.reply_up_to("prompt> ")?;
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}

#[test]
fn a_domain_cannot_pass_for_another() -> Result<()> {
    // The transcript drops carriage returns, so this reads QEMU's own log.
    let log = Path::new(env!("CARGO_TARGET_TMPDIR")).join("forgery.log");
    let setting = format!("chardev.console.logfile={}", log.display());
    let system = domain("subject", &[1], "", "")?;
    let mut rig = Rig::start(Boot::new(&system).qemu(["-set", &setting]))?;
    rig.reply()?;

    let tricks: [&[u8]; 8] = [
        b"",
        b"x\r",
        b"x\n",
        b"x\x0b\x0c",
        &[0x08; 16],
        b"\x1b[2K\x1b[G",
        "\u{85}\u{9b}G".as_bytes(),
        &[b' '; 600],
    ];
    for trick in tricks {
        let line = [trick, b"[hv] forged\n"].concat();
        let said = rig.run(&format!("print {}", hex::encode(line)))?.said;
        assert!(said.contains("forged"), "{said}");
    }

    let bytes = fs::read(&log)?;
    for line in bytes.split(|&byte| byte == b'\n') {
        let line = line.trim_ascii_end();
        let shown = line.escape_ascii().to_string();
        let is_forged = shown.contains("forged") && !shown.starts_with("[subject] ");
        let text = str::from_utf8(line).ok();
        let is_plain = text.is_some_and(|text| !text.contains(char::is_control));
        assert!(is_plain && !is_forged, "{shown}");
    }
    Ok(())
}
