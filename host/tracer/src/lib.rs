//! The plugin by which QEMU tells a [`Recorder`] what one domain does, for `bartizan run --profile`.
//!
//! Its arguments are `trace`, a file, and these numbers: the physical addresses `ram` and `tables`, their
//! sizes `memory` and `tables_size`, and the guest-physical `entry`. Code is the domain's if it is
//! translated below EL2, with a stage 2 from those tables. No other code is slowed.

#![allow(unsafe_code)]

mod qemu;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{process, thread};

use bartizan_abi::machine::RAM;
use bartizan_profile::{Core, Recorder, Register};
use qemu::*;

const VTTBR_BADDR: u64 = 0xFFFF_FFFF_FFFE;
const ERET: u32 = 0xD69F_03E0;
/// `msr icc_eoir0_el1` and `msr icc_eoir1_el1`, from `x0`.
const MSR_EOIR: [u32; 2] = [0xD518_C820, 0xD518_CC20];
/// QEMU is usually ended by a kill, which loses what has not been flushed.
const FLUSH_EVERY: Duration = Duration::from_millis(50);

struct Tracer {
    ram: Range<u64>,
    tables: Range<u64>,
    entry: u64,
    recorder: Mutex<Recorder<BufWriter<File>>>,
    /// Where QEMU keeps the first byte of `ram`.
    host_ram: OnceLock<usize>,
}

static TRACER: OnceLock<Tracer> = OnceLock::new();

fn tracer() -> &'static Tracer {
    TRACER.get().expect("it is set before any callback")
}

fn recorder() -> MutexGuard<'static, Recorder<BufWriter<File>>> {
    tracer().recorder.lock().expect("a panic ends QEMU")
}

/// The version of the interface in QEMU 9.2 and 10.0.
#[unsafe(export_name = "qemu_plugin_version")]
pub static VERSION: c_int = 4;

/// What QEMU calls as it loads the plugin.
///
/// # Safety
///
/// `arguments` is `count` C strings.
#[unsafe(export_name = "qemu_plugin_install")]
pub unsafe extern "C" fn install(
    id: u64,
    _: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: the caller says so, and the strings are copied here.
    let text = |index| unsafe {
        CStr::from_ptr(*arguments.add(index))
            .to_string_lossy()
            .into_owned()
    };
    match Tracer::new(&Vec::from_iter((0..count as usize).map(text))) {
        Ok(tracer) => TRACER.get_or_init(|| tracer),
        Err(error) => {
            eprintln!("cannot trace: {error}");
            return 1;
        }
    };
    qemu_plugin_register_vcpu_tb_trans_cb(id, instrument);
    qemu_plugin_register_atexit_cb(id, flush, 0);
    thread::spawn(|| {
        loop {
            thread::sleep(FLUSH_EVERY);
            flush(0, 0);
        }
    });
    0
}

impl Tracer {
    fn new(arguments: &[String]) -> Result<Self, Box<dyn std::error::Error>> {
        let values = BTreeMap::from_iter(arguments.iter().filter_map(|it| it.split_once('=')));
        let text = |key| values.get(key).ok_or(format!("there is no `{key}`"));
        let number = |key| {
            text(key)?
                .parse::<u64>()
                .map_err(|error| format!("`{key}`: {error}"))
        };
        let (ram, memory, tables) = (number("ram")?, number("memory")?, number("tables")?);
        // A release's board starts a new QEMU at each reset.
        let file = File::options()
            .create(true)
            .append(true)
            .open(text("trace")?)?;
        let entry = number("entry")?;
        Ok(Self {
            ram: ram..ram + memory,
            tables: tables..tables + number("tables_size")?,
            entry,
            recorder: Mutex::new(Recorder::new(BufWriter::new(file), memory, entry)),
            host_ram: OnceLock::new(),
        })
    }
}

extern "C" fn flush(_: u64, _: usize) {
    if let Err(error) = recorder().flush() {
        eprintln!("cannot write the trace: {error}");
        process::abort();
    }
}

/// The core whose callback is running. Only a callback that may read registers makes one.
struct Current;

impl Core for Current {
    fn register(&self, register: Register) -> u64 {
        static HANDLES: [OnceLock<usize>; 7] = [const { OnceLock::new() }; _];
        // QEMU calls some by the names that they have in AArch32.
        let names: &[&CStr] = match register {
            Register::Pstate => &[c"cpsr"],
            Register::SctlrEl1 => &[c"SCTLR_EL1", c"SCTLR"],
            Register::TcrEl1 => &[c"TCR_EL1"],
            Register::Ttbr0El1 => &[c"TTBR0_EL1"],
            Register::Ttbr1El1 => &[c"TTBR1_EL1"],
            Register::VbarEl1 => &[c"VBAR_EL1", c"VBAR"],
            Register::ElrEl1 => &[c"ELR_EL1"],
        };
        // SAFETY: `self` shows that this is such a callback.
        unsafe { read_register(*HANDLES[register as usize].get_or_init(|| find_register(names))) }
    }

    fn read(&self, offset: u64) -> Option<u64> {
        let Tracer { ram, host_ram, .. } = tracer();
        let host = host_ram.get()?;
        if offset >= ram.end - ram.start || !offset.is_multiple_of(8) {
            return None;
        }
        let word = (host + offset as usize) as *const u64;
        // SAFETY: the domain's RAM is one physical range, and each board's RAM is one block of QEMU's, which
        // lasts as long as QEMU. The domain's only core is in this callback, so nothing is writing.
        Some(u64::from_le(unsafe { word.read_volatile() }))
    }
}

unsafe extern "C" fn instrument(_: u64, block: *mut Block) {
    static VTTBR: OnceLock<usize> = OnceLock::new();
    let tracer = tracer();
    // SAFETY: QEMU calls this on the thread of the core that is about to run `block`. That and its
    // instructions are valid until this returns.
    unsafe {
        let level = Current.register(Register::Pstate) >> 2 & 3;
        let stage2 = read_register(*VTTBR.get_or_init(|| find_register(&[c"VTTBR_EL2"])));
        if level >= 2 || !tracer.tables.contains(&(stage2 & VTTBR_BADDR)) {
            return;
        }
        let pc = qemu_plugin_tb_vaddr(block);
        let host = qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0)).expose_provenance();
        // The domain's first block is at its entry, with the MMU off.
        let host_ram = tracer.host_ram.get_or_init(|| {
            assert!(pc == tracer.entry, "the domain did not start at its entry");
            host - (pc - RAM) as usize
        });
        // QEMU does not say when it drops a block, so this is never freed.
        let place = Box::leak(Box::new([pc, host.wrapping_sub(*host_ram) as u64]));
        qemu_plugin_register_vcpu_tb_exec_cb(block, execute, READS_REGISTERS, place);

        for index in 0..qemu_plugin_tb_n_insns(block) {
            let instruction = qemu_plugin_tb_get_insn(block, index);
            qemu_plugin_register_vcpu_mem_cb(
                instruction,
                access,
                READS_REGISTERS,
                READS_AND_WRITES,
                0,
            );
            let mut word = [0; 4];
            qemu_plugin_insn_data(instruction, word.as_mut_ptr(), word.len());
            let callback = match u32::from_le_bytes(word) {
                ERET => exception_return,
                word if MSR_EOIR.contains(&(word & !31)) => end_of_interrupt,
                _ => continue,
            };
            qemu_plugin_register_vcpu_insn_exec_cb(instruction, callback, READS_REGISTERS, 0);
        }
    }
}

unsafe extern "C" fn execute(_: c_uint, &[pc, offset]: &'static [u64; 2]) {
    recorder().execute(&Current, pc, offset);
}

unsafe extern "C" fn access(_: c_uint, kind: u32, address: u64, _: usize) {
    // SAFETY: these are the arguments of a memory callback, and the handle is used within it.
    let physical = unsafe {
        let handle = qemu_plugin_get_hwaddr(kind, address);
        (!handle.is_null()).then(|| qemu_plugin_hwaddr_phys_addr(handle))
    };
    let ram = &tracer().ram;
    let offset = physical
        .filter(|it| ram.contains(it))
        .map(|it| it - ram.start);
    recorder().access(&Current, address, offset, qemu_plugin_mem_is_store(kind));
}

extern "C" fn exception_return(_: c_uint, _: usize) {
    recorder().exception_return();
}

extern "C" fn end_of_interrupt(_: c_uint, _: usize) {
    recorder().end_of_interrupt();
}
