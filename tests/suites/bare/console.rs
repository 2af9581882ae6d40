//! One console shared by domains that cannot hold one another up.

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
