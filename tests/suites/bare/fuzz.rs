//! Seeded nonsense may cost a guest its life, but never the hypervisor's or a neighbour's.

use bartizan_abi::machine::{GIC_DISTRIBUTOR, GIC_REDISTRIBUTOR_STRIDE, GIC_REDISTRIBUTORS, UART};
use bartizan_harness::Result;

use crate::rig::{MAILBOX, Rig};

for_each_gic![
    malformed_calls_only_return_errors,
    random_device_accesses_hurt_nobody_else,
];

/// How many seeds each case gets, unless `BARTIZAN_FUZZ_SEEDS` asks for a longer search.
fn seeds() -> Result<std::ops::Range<u32>> {
    Ok(0..std::env::var("BARTIZAN_FUZZ_SEEDS").map_or(Ok(1), |count| count.parse())?)
}

fn malformed_calls_only_return_errors(gic: u32) -> Result<()> {
    let mut rig = Rig::with_neighbours(gic, "")?;
    for seed in seeds()? {
        let said = rig.run_quietly(&format!("fuzz-calls {seed}"))?;
        assert!(said.contains("fuzzed"));
    }
    rig.neighbours_are_well().map(drop)
}

fn random_device_accesses_hurt_nobody_else(gic: u32) -> Result<()> {
    let mut devices = vec![(UART, 0x1000), (MAILBOX, 0x200)];
    match gic {
        2 => devices.push((GIC_DISTRIBUTOR, 0x1000)),
        _ => devices.extend([
            (GIC_DISTRIBUTOR, 0x1_0000),
            (GIC_REDISTRIBUTORS, 2 * GIC_REDISTRIBUTOR_STRIDE),
            // Core 0's private interrupts, where random offsets would seldom fall.
            (GIC_REDISTRIBUTORS + 0x1_0000, 0x1000),
        ]),
    }
    let mut rig = Rig::with_neighbours(gic, crate::rig::ALWAYS_RESTARTS)?;
    for (address, size) in devices {
        for width in [1, 2, 4, 8] {
            for seed in seeds()? {
                let reply = rig.run(&format!("fuzz-device {address:#x} {size} {width} {seed}"))?;
                let was_faulted = reply.hypervisor.iter().any(|it| it.starts_with("fault"));
                // Any register may be accessed as a word, so that width must get all the way.
                assert!(reply.said.contains("fuzzed") || was_faulted && width != 4);
            }
        }
        rig.neighbours_are_well()?;
    }
    rig.check("calls")
}

/// With `-icount`, time is counted in instructions, so a busy host cannot make a period late.
#[test]
#[ignore = "slow"]
fn an_rtos_meets_its_deadlines_beside_a_million_random_calls_and_accesses() -> Result<()> {
    // Each round has 10,000 calls, and 8,000 accesses to each of two devices.
    const ROUNDS: u32 = 40;
    let subject = crate::rig::domain("subject", &[0, 1], "", crate::rig::ALWAYS_RESTARTS)?;
    let rtos =
        "[domain.rtos]\nkernel = 'sample:rtos'\nmemory = '4MiB'\ncores = [2]\ncmdline = 'report'";
    let boot = bartizan_harness::Boot::new(&(subject + rtos)).deadline(1800);
    let mut rig = Rig::start(boot.qemu(["-icount", "shift=0,sleep=off"]))?;
    rig.reply()?;
    for seed in 0..ROUNDS {
        let devices = [GIC_DISTRIBUTOR, UART].map(|at| format!("fuzz-device {at:#x} 4096 4"));
        for command in devices.into_iter().chain(["fuzz-calls".into()]) {
            assert!(
                rig.run(&format!("{command} {seed}"))?
                    .said
                    .contains("fuzzed")
            );
        }
    }
    rig.machine.assert_rtos_on_time()
}
