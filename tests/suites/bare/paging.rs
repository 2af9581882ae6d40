//! A paged domain runs as if its RAM were plain, and nothing done to its store reaches it.

use anyhow::{Context, ensure};
use bartizan_abi::image::{self, Header, PAGE};
use bartizan_abi::machine::RAM;
use bartizan_harness::{Boot, Result};
use zerocopy::FromBytes;

use crate::rig::{Rig, domain, lines_of, number_after};

/// Where the guest's `paging` commands put their pages.
const AREA: u64 = 0x4010_0000;
const SECRET: &[u8] = b"(secret)";
/// The smallest pool, with nothing pinned: even the vectors and the tables come and go.
const SMALLEST: &str = "local = '96KiB'";
/// The program pinned, and 34 frames.
const PINNED: &str = "local = '1160KiB', pin = [{ address = 0x4000_0000, size = '1MiB' }]";

fn subject(commands: &str, paging: &str, keys: &str) -> Result<String> {
    let keys = format!("paging = {{ {paging} }}\n{keys}");
    domain("subject", &[1], commands, &keys)
}

fn start(boot: Boot) -> Result<Rig> {
    let mut rig = Rig::start(boot)?;
    rig.reply()?;
    Ok(rig)
}

/// Where the store keeps a page of the area.
fn stored(rig: &Rig, page: u64) -> Result<u64> {
    Ok(rig.ram("subject")?.start + (AREA - RAM) + page * PAGE)
}

fn read_page(rig: &mut Rig, page: u64) -> Result<Vec<u8>> {
    let address = stored(rig, page)?;
    rig.machine.read_memory(address, PAGE as usize)
}

fn write_page(rig: &mut Rig, page: u64, bytes: &[u8]) -> Result<()> {
    let address = stored(rig, page)?;
    rig.machine.write_memory(address, bytes)
}

fn contains(bytes: &[u8], text: &[u8]) -> bool {
    bytes.windows(text.len()).any(|window| window == text)
}

/// Makes each kind of change to page 1. The guest panics if it ever reads a wrong word.
fn catches_every_change(rig: &mut Rig) -> Result<()> {
    let attacks: [fn(&mut Rig) -> Result<()>; 3] = [
        |rig| {
            let last_byte = stored(rig, 2)? - 1;
            rig.machine.flip_bit(last_byte, 7)
        },
        |rig| {
            let one = read_page(rig, 1)?;
            let two = read_page(rig, 2)?;
            write_page(rig, 1, &two)?;
            write_page(rig, 2, &one)
        },
        |rig| {
            rig.run_quietly("paging fill 1 1 4; paging flush")?;
            let old = read_page(rig, 1)?;
            rig.run_quietly("paging fill 1 1 5; paging flush")?;
            write_page(rig, 1, &old)
        },
    ];
    for attack in attacks {
        rig.run_quietly("paging fill 0 3 5; paging flush; paging verify 0 3 5; paging flush")?;
        attack(rig)?;
        let reply = rig.run("paging verify 0 3 5; echo survived")?;
        ensure!(!reply.said.contains("survived"));
        let [fault, restarting, started] = &reply.hypervisor[..] else {
            anyhow::bail!("{:?}", reply.hypervisor);
        };
        let expected = "fault in subject on core 0: page changed in the store, address 0x40101000,";
        ensure!(fault.starts_with(expected), "{fault}");
        ensure!(restarting == "subject restarting" && started == "subject started");
    }
    Ok(())
}

/// Everything that one choice of cryptography must do, in one run.
fn protects(board: &str, gic: u32, keys: &str, is_secret: bool) -> Result<()> {
    let system = subject(
        "",
        &format!("{SMALLEST}, {keys}"),
        crate::rig::ALWAYS_RESTARTS,
    )? + &domain("witness", &[2], "witness", "")?;
    let mut rig = Rig::start(Boot::new(&system).board(board).gic(gic))?;
    rig.reply()?;
    rig.run_quietly("paging without-mmu")?;
    ensure!(
        rig.run_quietly("paging greedy")?
            .contains("instructions ran")
    );

    let store = rig.ram("subject")?;
    let bytes = rig.machine.read_memory(store.start, store.size as usize)?;
    for plaintext in [SECRET, b"there is no command", b"rng-seed"] {
        ensure!(contains(&bytes, plaintext) != is_secret, "{plaintext:?}");
    }
    // `flush` only reads these, so the pager has had no reason to touch their places.
    let read_only = &bytes[(AREA - RAM + 192 * PAGE) as usize..][..192 * PAGE as usize];
    ensure!(read_only.iter().all(|&byte| byte == 0));

    // Page 1 of the program is never written, so its place changes only with the key.
    let mut boots = Vec::new();
    for _ in 0..2 {
        boots.push(rig.machine.read_memory(store.start + PAGE, 64)?);
        rig.run("reset")?;
    }
    ensure!((boots[0] != boots[1]) == is_secret);

    catches_every_change(&mut rig)?;
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}

#[test]
fn sha256_catches_every_change() -> Result<()> {
    protects("qemu-virt", 2, "mode = 'hashed', policy = 'lru'", false)
}

#[test]
fn aes_gcm_catches_every_change_and_shows_nothing() -> Result<()> {
    protects("qemu-virt", 3, "mode = 'sealed'", true)
}

#[test]
fn poly1305_catches_every_change() -> Result<()> {
    let keys = "mode = 'hashed', crypto_extension = false";
    protects("qemu-virt", 3, keys, false)
}

#[test]
fn the_pis_default_cipher_catches_every_change_and_shows_nothing() -> Result<()> {
    protects("raspi4", 2, "mode = 'sealed', policy = 'lru'", true)
}

#[test]
fn changed_code_never_runs_and_by_default_the_domain_stays_stopped() -> Result<()> {
    let system = subject("", &format!("{SMALLEST}, mode = 'hashed'"), "")?
        + &domain("witness", &[2], "witness", "")?;
    let mut rig = start(Boot::new(&system))?;
    // The first page of the program has the entry code, which has been dropped by now.
    rig.run_quietly("paging flush")?;
    let program = rig
        .machine
        .image()
        .contents("subject")
        .context("no subject")?
        .kernel;
    let zeros = vec![0; (program.size / 2) as usize];
    let store = rig.ram("subject")?.start;
    rig.machine.write_memory(store, &zeros)?;

    rig.send("paging greedy")?;
    let fault = rig.machine.expect("[hv] fault in subject")?;
    ensure!(fault.contains("page changed in the store"), "{fault}");
    rig.machine.expect("[hv] subject stopped")?;
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}

#[test]
fn an_attacker_who_races_the_page_in_is_caught_or_changes_nothing() -> Result<()> {
    const FINDINGS: usize = 12;
    for mode in ["hashed", "sealed"] {
        let paging = format!("{PINNED}, mode = '{mode}', policy = 'lru', expose_store = true");
        let system = |area: u64| -> Result<Boot> {
            let victim = subject("paging churn", &paging, crate::rig::ALWAYS_RESTARTS)?;
            let attack = format!("paging attack {area}");
            let attacker = domain("attacker", &[0], &attack, "role = 'base'")?;
            Ok(Boot::new(&(victim + &attacker)))
        };
        let store = system(0)?.system()?.layout().domains[0].physical(AREA);
        let mut machine = system(store.context("no store")?)?.start()?;
        machine.wait_until("findings", |transcript| {
            let console = transcript.console();
            assert!(!console.contains("guest panic") && !console.contains("fault in attacker"));
            (console.matches("page changed in the store").count() >= FINDINGS).then_some(())
        })?;
    }
    Ok(())
}

#[test]
fn the_base_reaches_neither_a_store_that_is_not_exposed_nor_the_pool_of_one_that_is() -> Result<()>
{
    let paged = |name, core, exposed| {
        let keys = format!("paging = {{ {SMALLEST}, mode = 'hashed', expose_store = {exposed} }}");
        domain(name, &[core], "sleep", &keys)
    };
    let base = domain("subject", &[0], "", "role = 'base'")?;
    let system = base + &paged("open", 1, true)? + &paged("shut", 2, false)?;
    let mut rig = start(Boot::new(&system))?;
    let [_, open, shut] = &rig.machine.system().layout().domains.clone()[..] else {
        anyhow::bail!("there are three domains");
    };
    rig.run_quietly(&format!("touch read {}", open.ram[0].host.start))?;
    for address in [
        shut.ram[0].host.start,
        open.local.start,
        open.local.end() - 8,
    ] {
        let reply = rig.run(&format!("touch read {address}"))?;
        let is_fault = |line: &String| line.contains("read outside the domain");
        ensure!(reply.hypervisor.iter().any(is_fault), "{address:#x}");
    }
    Ok(())
}

for_each_gic!(a_pinned_interrupt_does_not_wait_for_a_page);

/// With `-icount` the counter counts instructions, so these figures do not depend on the host.
fn a_pinned_interrupt_does_not_wait_for_a_page(gic: u32) -> Result<()> {
    let system = subject("", &format!("{PINNED}, mode = 'sealed'"), "")?;
    let mut rig = start(Boot::new(&system).gic(gic).qemu(["-icount", "shift=4"]))?;
    let fault = number_after(&rig.run_quietly("paging time-faults")?, "worst fault ")?;
    let said = rig.run_quietly("paging time-interrupts 8")?;
    ensure!(number_after(&said, "latency ")? < fault / 5, "{said}");
    let interrupts = number_after(&said, "interrupts ")?;
    let faults = number_after(&said, "faults ")?;
    ensure!(interrupts > faults && faults > 500, "{said}");

    let counters = rig.run_quietly("paging counters")?;
    ensure!(number_after(&counters, "evictions: ")? > faults);
    ensure!(number_after(&counters, "worst_ticks: ")? > fault / 2);
    // The hypervisor takes a buffer only from a pinned page, and never from the store.
    ensure!(rig.run_quietly("paging call-with 0")?.contains("result -2"));
    Ok(())
}

#[test]
fn a_worker_that_cannot_run_stops_its_own_domain_alone() -> Result<()> {
    let system = subject(
        "",
        &format!("{SMALLEST}, mode = 'sealed'"),
        crate::rig::ALWAYS_RESTARTS,
    )? + &domain("witness", &[2], "witness", "")?;
    let mut rig = Rig::start(Boot::new(&system).qemu(["-S"]))?;
    let bytes = rig.machine.image().bytes();
    let span = rig.machine.image().span();
    let (header, _) = Header::read_from_prefix(bytes).ok().context("no header")?;
    let system = image::System::ref_from_prefix(&bytes[header.footprint as usize..]);
    let worker = system.ok().context("no system")?.0.domains[0].paging.worker;
    // An undefined instruction at its entry point, as AES would be on a CPU that lacks it.
    let entry = span.start + worker.start + 0x800;
    rig.machine.write_memory(entry, &[0; 4])?;

    rig.machine
        .expect("[hv] cannot load subject: the pager's worker failed")?;
    rig.machine.expect("[hv] subject stopped")?;
    rig.witness_is_well("witness", &["ticks"]).map(drop)
}

#[test]
fn the_sample_rtos_keeps_its_period_on_every_board_while_its_lowest_task_thrashes() -> Result<()> {
    let system = "[domain.rtos]\nkernel = 'sample:rtos'\nmemory = '4MiB'\ncores = [2]\n\
        cmdline = 'report busy'\n[domain.rtos.paging]\nlocal = '216KiB'\nmode = 'sealed'\n\
        pin = ['.text', '.rodata', '.data', '.bss', '.stack']";
    for (board, gic) in [("qemu-virt", 3), ("raspi4", 2)] {
        // A period is then 78,000 instructions, and without the extension a fault takes two.
        let boot = Boot::new(system).board(board).gic(gic);
        let mut machine = boot.qemu(["-icount", "shift=7,sleep=off"]).start()?;
        let reports = machine.wait_until("four reports", |transcript| {
            let reports = lines_of(transcript.console(), "rtos").map(str::to_owned);
            <[String; 4]>::try_from(Vec::from_iter(reports.take(4))).ok()
        })?;
        for (report, rpm) in reports.iter().zip([1500, 3000, 600, 1500]) {
            ensure!(report.contains("missed 0,"), "{board}: {report}");
            // A report may come a few periods late, when the motor is on its way to the next speed.
            let is_prompt = number_after(report, "periods ")? % 100 == 0;
            ensure!(
                !is_prompt || number_after(report, "speed ")? == rpm,
                "{report}"
            );
        }
    }
    Ok(())
}
