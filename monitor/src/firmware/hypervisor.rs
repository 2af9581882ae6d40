//! Calls to the hypervisor.
//!
//! Each wrapper is safe because it passes only buffers that it has borrowed. They assume that the
//! runtime's virtual addresses are its guest-physical ones, as `layout` maps them.

#![allow(unsafe_code)]

use core::arch::asm;

use aarch64_cpu::asm::wfi;
use bartizan_abi::board::BOARD;
use bartizan_abi::call::{self, AlarmSource, ControlRegisters, Error};
use bartizan_abi::detail::Detail;
use bartizan_abi::image::Span;
use bartizan_abi::mailbox::Buffer;
use bartizan_abi::measure::{self, Digest, State};
use bartizan_abi::policy::{self, MAX_LINE, Outcome};
use bartizan_abi::supervision::{Failure, TAKE_FAILURE};
use bartizan_abi::wire::{Finding, Source};
use zerocopy::FromZeros;

const PSCI_SYSTEM_OFF: u32 = 0x8400_0008;

/// Returns the checked `x0`, and the two registers after it.
///
/// # Safety
///
/// If the function takes a buffer, the arguments must name one that it may use.
unsafe fn hvc(function: u32, arguments: [u64; 3]) -> Result<(u64, [u64; 2]), Error> {
    let (x0, x1, x2);
    // SAFETY: the hypervisor keeps every register but these, and the caller answers for memory.
    unsafe {
        asm!(
            "hvc #0",
            inout("x0") u64::from(function) => x0,
            inout("x1") arguments[0] => x1,
            inout("x2") arguments[1] => x2,
            inout("x3") arguments[2] => _,
            options(nostack),
        );
    }
    Ok((Error::check(x0)?, [x1, x2]))
}

pub fn receive(buffer: &mut Buffer) -> Result<usize, Error> {
    let arguments = [buffer.as_mut_ptr() as u64, buffer.len() as u64, 0];
    // SAFETY: the buffer is ours to write, and its address is guest-physical too.
    let (length, _) = unsafe { hvc(call::MAILBOX_RECEIVE, arguments) }?;
    Ok(length as usize)
}

pub fn send(datagram: &[u8]) -> Result<(), Error> {
    let arguments = [datagram.as_ptr() as u64, datagram.len() as u64, 0];
    // SAFETY: the call only reads the datagram.
    unsafe { hvc(call::MAILBOX_SEND, arguments) }.map(drop)
}

pub fn generation() -> u64 {
    // SAFETY: the call takes no buffer.
    let result = unsafe { hvc(call::WATCH_GENERATION, [0; 3]) };
    result.expect("this domain is a monitor").0
}

pub fn take_alarm() -> Option<(Finding, Detail)> {
    // SAFETY: the call takes no buffer.
    let (code, [address, pc]) = unsafe { hvc(call::TAKE_ALARM, [0; 3]) }.ok()?;
    let source = match AlarmSource::from_code(code) {
        Some(AlarmSource::Denial) => Source::DENIAL,
        Some(AlarmSource::CodeWrite) => Source::CODE_WRITE,
        Some(AlarmSource::Measurer) => Source::MEASURER,
        Some(AlarmSource::Dma) => Source::DMA,
        Some(AlarmSource::Filter) => Source::FILTER,
        Some(AlarmSource::Pager) => Source::PAGER,
        Some(AlarmSource::Fault) | None => Source::FAULT,
    };
    let detail = match source {
        Source::CODE_WRITE | Source::FILTER => Detail::new(format_args!("pc {pc:#x}")),
        _ => Detail::NONE,
    };
    Some((Finding { source, address }, detail))
}

pub fn take_failure(from: u64) -> Option<(u64, Failure)> {
    let mut failure = Failure::new_zeroed();
    // SAFETY: the buffer is ours to write, and any bytes are valid for it.
    let (domain, _) = unsafe { hvc(TAKE_FAILURE, [&raw mut failure as u64, from, 0]) }.ok()?;
    Some((domain, failure))
}

pub fn enforce(settings: Span, generation: u64) -> Result<(), Error> {
    // SAFETY: the call touches none of this domain's memory.
    unsafe { hvc(call::ENFORCE, [settings.start, settings.size, generation]) }.map(drop)
}

pub fn load_policy(table: &[u8], version: u64) -> Result<Outcome, Error> {
    let arguments = [table.as_ptr() as u64, table.len() as u64, version];
    // SAFETY: the call only reads the table.
    unsafe { hvc(policy::LOAD, arguments) }.map(|(code, _)| Outcome(code as u8))
}

pub fn take_audit(line: &mut [u8; MAX_LINE]) -> Option<usize> {
    // SAFETY: the buffer is ours to write, and as long as the call expects.
    let (length, _) = unsafe { hvc(policy::TAKE_AUDIT, [line.as_mut_ptr() as u64, 0, 0]) }.ok()?;
    Some(length as usize)
}

pub fn registers(core: u64, since: u64) -> Result<Option<ControlRegisters>, Error> {
    let mut registers = ControlRegisters::default();
    // SAFETY: the buffer is ours to write, and any bytes are valid for it.
    let (is_on, _) = unsafe {
        hvc(
            call::WATCH_REGISTERS,
            [core, &raw mut registers as u64, since],
        )
    }?;
    Ok((is_on != 0).then_some(registers))
}

pub fn admit_payload(file: &Digest) -> bool {
    // SAFETY: the call only reads the digest.
    unsafe { hvc(measure::ADMIT_PAYLOAD, [file.as_ptr() as u64, 0, 0]) }.is_ok()
}

pub fn read_state() -> Option<State> {
    let mut state = State::default();
    // SAFETY: the buffer is ours to write, and any bytes are valid for it.
    unsafe { hvc(measure::READ_STATE, [&raw mut state as u64, 0, 0]) }.ok()?;
    Some(state)
}

pub fn read_list(offset: u64, into: &mut [u8]) -> Option<usize> {
    let arguments = [into.as_mut_ptr() as u64, into.len() as u64, offset];
    // SAFETY: the buffer is ours to write, and the call is told its length.
    Some(unsafe { hvc(measure::READ_LIST, arguments) }.ok()?.0 as usize)
}

pub fn retire(digest: &Digest) -> Option<()> {
    // SAFETY: the call only reads the digest.
    let result = unsafe { hvc(measure::RETIRE, [digest.as_ptr() as u64, 0, 0]) };
    result.ok().map(drop)
}

pub fn list_anew(each_path: bool) -> Option<u64> {
    // SAFETY: the call takes no buffer.
    let (entries, _) = unsafe { hvc(measure::LIST_ANEW, [each_path.into(), 0, 0]) }.ok()?;
    Some(entries)
}

pub fn control(buffer: &mut [u8], length: usize) -> Option<usize> {
    let arguments = [
        buffer.as_mut_ptr() as u64,
        length.min(buffer.len()) as u64,
        buffer.len() as u64,
    ];
    // SAFETY: the buffer is ours to write, and the call is told its length.
    Some(unsafe { hvc(call::CONTROL, arguments) }.ok()?.0 as usize)
}

pub fn read_console(into: &mut [u8]) -> Option<(usize, u64)> {
    let arguments = [into.as_mut_ptr() as u64, into.len() as u64, 0];
    // SAFETY: the buffer is ours to write, and the call is told its length.
    let (length, [written, _]) = unsafe { hvc(call::WATCH_CONSOLE, arguments) }.ok()?;
    Some((length as usize, written))
}

pub fn release(restart: bool) -> Result<(), Error> {
    // SAFETY: the call takes no buffer.
    unsafe { hvc(call::RELEASE, [restart.into(), 0, 0]) }.map(drop)
}

pub fn board(operation: u64) -> Result<u64, Error> {
    // SAFETY: the call takes no buffer.
    Ok(unsafe { hvc(BOARD, [operation, 0, 0]) }?.0)
}

pub fn sleep(until: u64) {
    // SAFETY: the call takes no buffer.
    unsafe { hvc(call::SLEEP, [until, 0, 0]) }.expect("this monitor is scheduled");
}

/// Marks one turn of a wait for another core.
pub fn relax() {
    // SAFETY: a hint.
    unsafe { asm!("yield", options(nomem, nostack)) };
}

pub fn power_off() -> ! {
    // SAFETY: the call takes no buffer.
    _ = unsafe { hvc(PSCI_SYSTEM_OFF, [0; 3]) };
    loop {
        wfi();
    }
}
