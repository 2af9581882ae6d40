//! Software-generated interrupts: who gets them, and from whom.

use bartizan_guest::gic::DEFAULT_PRIORITY;
use bartizan_guest::gic::State::Pending;

use super::*;
use crate::check::{Checks, checks, wait_until};
use crate::helper::Helper;

pub const CHECKS: Checks = checks![
    all_sixteen_arrive,
    lists_and_filters_reach_exactly_their_cores,
    each_sender_is_named_and_counted,
    a_second_sender_waits_while_the_first_is_active,
    senders_can_be_read_set_and_cleared,
    an_sgi_wakes_a_sleeping_core,
];

const SGI: u32 = 5;

fn all_sixteen_arrive() -> Outcome {
    for intid in 0..16 {
        raise(intid, DEFAULT_PRIORITY);
        handle(intid)?;
    }
    nothing_waits()
}

/// Takes [`SGI`] from `sender`, whom only GICv2 names.
fn handle_from(sender: usize) -> Outcome {
    let interrupt = take(SGI)?;
    gic().end(interrupt);
    same(interrupt.source(), if is_v2() { sender } else { 0 })
}

fn lists_and_filters_reach_exactly_their_cores() -> Outcome {
    let mut helpers = [1, 2].map(Helper::start);
    let lists = (0..8).map(|list| (Targets::List(list), list));
    let filters = [(Targets::Others, 0b101), (Targets::Myself, 0b010)];
    let listen = || enable(SGI, DEFAULT_PRIORITY);
    listen();
    helpers.iter_mut().for_each(|helper| helper.run(listen));

    for (targets, expected) in lists.chain(filters) {
        helpers[0].run(|| gic().send_sgi(SGI, targets));
        let receive = |core: usize| {
            if expected & 1 << core != 0 {
                handle_from(1)?;
            }
            nothing_waits()
        };
        receive(0)?;
        helpers[0].run(|| receive(1))?;
        helpers[1].run(|| receive(2))?;
    }
    Ok(())
}

fn send_from(sender: usize) {
    match sender {
        0 => pend(SGI),
        _ => Helper::start(sender).run(|| gic().send_sgi(SGI, Targets::List(1))),
    }
}

/// GICv2 keeps one SGI for each sender; GICv3 merges them.
fn each_sender_is_named_and_counted() -> Outcome {
    enable(SGI, DEFAULT_PRIORITY);
    [3, 0, 1, 2, 1].into_iter().for_each(send_from);
    let expected = if is_v2() { 0b1111_u32 } else { 1 };
    let mut senders = 0;
    for _ in 0..expected.count_ones() {
        let interrupt = take(SGI)?;
        senders |= 1 << interrupt.source();
        gic().end(interrupt);
    }
    same(senders, expected)?;
    nothing_waits()
}

fn a_second_sender_waits_while_the_first_is_active() -> Outcome {
    enable(SGI, DEFAULT_PRIORITY);
    send_from(2);
    let first = take(SGI)?;
    send_from(1);
    nothing_gets_through()?;
    gic().end(first);
    handle_from(1)?;
    nothing_waits()
}

/// GICv2 has a byte of senders for each SGI; GICv3 has the ordinary pending bit.
fn senders_can_be_read_set_and_cleared() -> Outcome {
    enable(SGI, DEFAULT_PRIORITY);
    send_from(1);
    wait_until("the SGI", || gic().is(Pending, SGI))?;
    if is_v2() {
        let set = gic().distributor.at(gicd::SPENDSGIR + SGI as usize);
        let clear = gic().distributor.at(gicd::CPENDSGIR + SGI as usize);
        same((set.read8(0), clear.read8(0)), (0b0010, 0b0010))?;
        set.write8(0, 0b1100);
        same(gic().distributor.read(gicd::SPENDSGIR + 4), 0b1110 << 8)?;
        clear.write8(0, 0b1010);
        same(set.read8(0), 0b0100)?;
        handle_from(2)?;
        same(set.read8(0), 0)?;
        set.write8(0, 0b1001);
        gic().distributor.write(gicd::CPENDSGIR + 4, u32::MAX);
    } else {
        gic().clear(Pending, SGI);
        nothing_waits()?;
        gic().set(Pending, SGI);
        handle(SGI)?;
    }
    is_in(SGI, &[])?;
    nothing_waits()
}

fn an_sgi_wakes_a_sleeping_core() -> Outcome {
    let mut helper = Helper::start(3);
    helper.run(|| enable(SGI, DEFAULT_PRIORITY));
    enable(SGI, DEFAULT_PRIORITY);
    for _ in 0..10 {
        let answer = || {
            aarch64_cpu::asm::wfi();
            handle_from(0)?;
            gic().send_sgi(SGI, Targets::List(1));
            Ok(())
        };
        let (answered, asked) = helper.beside(answer, || {
            gic().send_sgi(SGI, Targets::List(1 << 3));
            aarch64_cpu::asm::wfi();
            handle_from(3)
        });
        answered.and(asked)?;
    }
    Ok(())
}
