use bartizan_abi::call::{self, AlarmSource};
use bartizan_abi::control::{Reply, operation, state};
use bartizan_abi::image::Span;
use bartizan_abi::machine::{DOORBELL_INTID, GIC_DISTRIBUTOR, RAM, UART, UART_INTID, WATCH_WINDOW};
use bartizan_virtio::mmio::register;
use zerocopy::{FromBytes, IntoBytes};

use super::system_registers::{Emulation, decode};
use crate::fake::platform::*;
use crate::fake::system::*;
use crate::fake::{Driver, Rig, request};
use crate::ipc::doorbell;
use crate::platform::features::IdRegisters;
use crate::platform::syndrome::{Encoding, Syndrome, class};
use crate::platform::{Registers, pl011};
use crate::vdev::ports::Port;
use crate::vgic::Version;

const ISENABLER: u64 = GIC_DISTRIBUTOR + 0x100;

/// Turns the distributor on, and enables an interrupt.
fn enable(intid: u32) -> [Step; 2] {
    let register = ISENABLER + u64::from(intid / 32 * 4);
    [
        store(GIC_DISTRIBUTOR, 1),
        store(register, 1 << (intid % 32)),
    ]
}

/// An MRS or MSR, with `x0` as its operand.
fn system_register((op0, op1, crn, crm, op2): Encoding, reads: bool) -> Syndrome {
    let fields = [
        (op0, 20),
        (op2, 17),
        (op1, 14),
        (crn, 10),
        (crm, 1),
        (reads.into(), 0),
    ];
    let details = fields.map(|(field, shift)| u64::from(field) << shift);
    syndrome(class::SYSTEM_REGISTER, details.iter().sum())
}

fn mrs(encoding: Encoding) -> Step {
    Step::Trap(system_register(encoding, true), vec![0xBAD], 0)
}

fn msr(encoding: Encoding, value: u64) -> Step {
    Step::Trap(system_register(encoding, false), vec![value], 0)
}

#[test]
fn an_emulated_access_has_its_effect_and_is_skipped() {
    let after = Rig::new().run(
        0,
        [
            store(ISENABLER + 4, 0x30),
            store(ISENABLER + 4, 1),
            load(ISENABLER + 4),
        ],
    );
    assert_eq!(after[2].get(0), 0x31);
    assert_eq!(after[2].pc(), RAM + 12);
}

#[test]
fn an_sgi_to_itself_is_listed_before_the_guest_goes_on() {
    let to_itself = store(GIC_DISTRIBUTOR + 0xF00, 2 << 24 | 5);
    let after = Rig::new().run(0, enable(5).into_iter().chain([to_itself]));
    assert_eq!(after[1].interrupts, []);
    assert_eq!(after[2].interrupts, [5]);
}

#[test]
fn output_is_queued_under_its_domains_name_and_raises_the_uarts_line() {
    let mut rig = Rig::new();
    let unmask = store(UART + pl011::IMSC as u64, pl011::INT_TX);
    let output = b"hi\n".map(|byte| store(UART, byte.into()));
    let after = rig.run(
        2,
        enable(UART_INTID).into_iter().chain([unmask]).chain(output),
    );
    assert_eq!(after[2].interrupts, []);
    assert_eq!(after[3].interrupts, [UART_INTID as u8]);
    assert_eq!(rig.console(), "[eyes] hi\n");
}

#[test]
fn a_signal_that_waited_is_taken_as_soon_as_its_domain_runs() {
    let mut rig = Rig::new();
    doorbell::notify_monitors(rig.caller(BASE));
    let after = rig.run(
        2,
        enable(DOORBELL_INTID).into_iter().chain([Step::Interrupt]),
    );
    assert_eq!(after[1].interrupts, []);
    assert_eq!(after[2].interrupts, [DOORBELL_INTID as u8]);
}

#[test]
fn a_request_on_the_control_port_is_answered_there() {
    let mut rig = Rig::new();
    let port = Driver::open(rig.domain(BASE), Port::Control);
    port.make_room();
    port.write(request(operation::LEND, SANDBOX, 1).as_bytes());
    let notify = store(
        MAILBOX + register::QUEUE_NOTIFY as u64,
        port.input() as u32 + 1,
    );
    rig.run(0, [notify]);
    let reply = Reply::read_from_bytes(&port.read()).unwrap();
    assert_eq!(
        (reply.operation, reply.tag, reply.refusal),
        (operation::LEND, 77, 0)
    );
    assert_eq!(rig.hv.scaler.lock().cores(rig.domain(SANDBOX).id).0, 0b10);
}

#[test]
fn each_fault_is_named_and_ends_the_boot() {
    let pair = Step::Trap(syndrome(class::DATA_ABORT, 0b111), vec![], UART);
    let external = Step::Trap(syndrome(class::DATA_ABORT, 0b1_0000), vec![], RAM);
    for (step, report) in [
        (load(0x1000), "read outside the domain, address 0x1000"),
        (
            store(UART + 2, 0),
            "write that cannot be emulated, address 0x9000002",
        ),
        (pair, "read that cannot be emulated, address 0x9000000"),
        (external, "read that the bus refused, address 0x40000000"),
        (
            Step::Trap(syndrome(class::SYSTEM_ERROR, 2), vec![], 0),
            "bus error, syndrome 0xbe000002, address 0x0",
        ),
    ] {
        let mut rig = Rig::new();
        assert!(rig.run(0, [step]).is_empty());
        assert_eq!(
            rig.console(),
            format!("[hv] fault in base on core 0: {report}, pc 0x40000000\n")
        );
        assert!(matches!(rig.alarms()[..], [(AlarmSource::Fault, _)]));
        assert_eq!(rig.state(BASE), state::FRESH);
    }
}

#[test]
fn a_monitor_can_only_read_what_it_watches_and_only_with_the_policys_consent() {
    let window = WATCH_WINDOW + RAM;
    let mut rig = Rig::new();
    // The read finds the page mapped, so it was a fault during a change, and is tried again.
    let after = rig.run(2, [load(window), refused_store(window, 0)]);
    assert_eq!(Vec::from_iter(after.iter().map(Registers::pc)), [RAM]);
    assert!(rig.console().contains("write without permission"));

    let mut rig = Rig::denying(&["base_t:memory read"]);
    rig.run(2, [load(window)]);
    assert!(rig.console().contains("read that the policy denies"));
}

#[test]
fn a_guest_built_for_another_machine_is_told_the_likely_cure() {
    for (address, key) in [(0x080A_0014, "`gic = 3`"), (0x47FF_F000, "`memory`")] {
        let mut rig = Rig::new();
        rig.run(3, [load(address)]);
        let console = rig.console();
        let is_hint = |line: &str| line.starts_with("[hv] hint for paged: ") && line.contains(key);
        assert!(console.lines().any(is_hint), "{console}");
    }
}

#[test]
fn a_system_register_is_emulated_or_else_undefined() {
    const ACTLR_EL1: Encoding = (3, 0, 1, 0, 1);
    const MDSCR_EL1: Encoding = (2, 0, 0, 2, 2);
    const LORC_EL1: Encoding = (3, 0, 10, 4, 3);
    let mut at_el0 = vec![0; 31];
    at_el0[30] = 1;
    let steps = [
        mrs(ACTLR_EL1),
        msr(MDSCR_EL1, 0x8000),
        mrs(MDSCR_EL1),
        mrs(LORC_EL1),
        Step::Trap(syndrome(0x19, 0), vec![], 0),
        Step::Trap(system_register(ACTLR_EL1, true), at_el0, 0),
    ];
    let after = Rig::new().run(0, steps);
    let seen = after
        .iter()
        .map(|context| (context.get(0), context.pc() - RAM, context.undefined));
    let expected = [
        (0, 4, 0),
        (0x8000, 8, 0),
        (0x8000, 12, 0),
        (0xBAD, 12, 1),
        (0xBAD, 12, 2),
        (0, 12, 3),
    ];
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
fn id_and_gic_registers_exist_only_where_they_trap() {
    let mut shown = IdRegisters::default();
    shown.0[3][1] = 0x21;
    let pfr1 = system_register((3, 0, 0, 4, 1), true);
    assert_eq!(
        decode(pfr1, Version::V2, Some(&shown)),
        Emulation::Constant(0x21)
    );
    assert_eq!(decode(pfr1, Version::V2, None), Emulation::Undefined);
    let dir = |reads, gic| decode(system_register((3, 0, 12, 11, 1), reads), gic, None);
    assert_eq!(dir(false, Version::V3), Emulation::Deactivate);
    assert_eq!(dir(true, Version::V3), Emulation::Undefined);
    assert_eq!(dir(false, Version::V2), Emulation::Undefined);
}

#[test]
fn a_loop_over_sets_and_ways_flushes_the_domains_own_memory_once() {
    const DC_CISW: Encoding = (1, 0, 7, 14, 2);
    for (domain, core) in [(BASE, 0), (PAGED, 3)] {
        let mut rig = Rig::new();
        rig.run(core, [0x40, 0, 0x80].map(|operand| msr(DC_CISW, operand)));
        let config = rig.domain(domain).config;
        let own = if domain == PAGED {
            config.local().pool
        } else {
            config.ram[0].host
        };
        let mut flushed = Span::new(own.start, 0);
        for event in take_events() {
            if let Event::Flush(span) = event {
                assert_eq!(span.start, flushed.end());
                flushed.size += span.size;
            }
        }
        assert_eq!(flushed, own);
    }
}

#[test]
fn an_evicted_core_resumes_with_its_registers() {
    let mut rig = Rig::new();
    let ask = |rig: &Rig, operation| {
        rig.request(BASE, request(operation, SANDBOX, 1), &[])
            .unwrap()
    };
    ask(&rig, operation::LEND);
    rig.turn(1);
    let work = rig.begin(1);
    ask(&rig, operation::RECLAIM);
    hardware(|hardware| {
        hardware.script = [
            hvc(call::SLEEP, &[1, 2, 3]),
            load(ISENABLER),
            Step::Interrupt,
        ]
        .into()
    });
    let outcome = super::enter(rig.core(1), work.domain, Default::default(), &work.start);
    drop(rig.core(1).end_work(work, outcome));
    assert_eq!(rig.state(SANDBOX), state::SUSPENDED);

    ask(&rig, operation::LEND);
    hardware(|hardware| hardware.entries.clear());
    let after = rig.run(1, [Step::Interrupt]);
    assert_eq!((after[0].pc(), after[0].get(3)), (RAM + 4, 3));
}
