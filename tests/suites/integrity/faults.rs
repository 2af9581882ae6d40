//! One fault for each check, made from outside and in places that Linux does not use.

use anyhow::{Context, bail};
use bartizan_abi::image::PAGE;
use bartizan_abi::integrity::branch;
use bartizan_abi::wire::Source;
use bartizan_harness::Result;
use zerocopy::IntoBytes;

use crate::guest::{ADDRESS, Guest};

/// Bits of a page table's entry.
const READ_ONLY: u64 = 1 << 7;
const KERNEL_NEVER_EXECUTES: u64 = 1 << 53;

/// Checks that there has been no finding, and then that each fault makes its own and no other.
pub fn inject_all(guest: &mut Guest, has_kpti: bool) -> Result<()> {
    inject_all_but_registers(guest, has_kpti)?;
    in_registers(guest)
}

/// Likewise, without the one fault after which Linux cannot go on.
pub fn inject_all_but_registers(guest: &mut Guest, has_kpti: bool) -> Result<()> {
    assert_eq!(
        guest.run("cat /proc/sys/kernel/tainted")?.parse::<u32>()? & 0x280,
        0
    );
    guest.run("modprobe dummy && modprobe veth && (load 999999 static_keys &)")?;
    guest.assert_no_other_finding(&[]);
    in_the_image(guest)?;
    guest.run("killall load")?;
    in_module_files(guest)?;
    in_mappings(guest)?;
    if has_kpti {
        in_user_tables(guest)?;
    }
    in_records(guest)?;
    in_module_constants(guest)?;
    in_module_code(guest)?;
    guest.assert_no_other_finding(&[]);
    Ok(())
}

/// Aims the LSM hook `stub`, which has a program and which nothing here calls, at memory that is
/// not BPF's. The word is one that an attached program could have put there.
pub fn in_lsm_hook(guest: &mut Guest, stub: &str) -> Result<()> {
    const LINK: u32 = 1 << 31;
    let call = guest.symbol(stub)? + 4;
    let target = guest.symbol("init_task")?;
    let word = branch(call as i64, target as i64).context("out of reach")? | LINK;
    let mut debugger = guest.debugger()?;
    let at = debugger.physical(call)?;
    debugger.paused.write_memory(at, word.as_bytes())?;
    drop(debugger);
    let text = format!("({stub}+0x4: it calls {target:#x}, which is not BPF's)");
    guest
        .expect_finding(Source::FUNCTION_TRACING, &text)
        .map(drop)
}

/// A table entry, a handler's code, a reference to a table and a vector, while a static key flips.
fn in_the_image(guest: &mut Guest) -> Result<()> {
    const ACCT: u64 = 89;
    let entry = guest.symbol("sys_call_table")? + 8 * ACCT;
    let handler = guest.symbol("__arm64_sys_acct")?;
    let other = guest.symbol("__arm64_sys_swapon")?;
    guest.debugger()?.write(entry, other)?;
    // Linux's own idea of its addresses confirms the monitor's, whatever KASLR has done.
    let detail = format!("(sys_call_table+0x2c8: expected {handler:#x}, found {other:#x})");
    let line = guest.expect_finding(Source::KERNEL_DATA, &detail)?;
    guest.wait_for_proxy(&format!("quarantined: {line}"))?;

    // Nothing here makes a 32-bit system call. ADRP gives the page of their table.
    let dispatch = guest.symbol("do_el0_svc_compat")?;
    let mut debugger = guest.debugger()?;
    let is_adrp = |word: u64| word & 0x9F00_0000 == 0x9000_0000;
    let adrp = (0..128)
        .step_by(4)
        .find(|at| debugger.read(dispatch + at).is_ok_and(is_adrp));
    drop(debugger);
    let places = [
        ("__arm64_sys_acct", 0x10),
        (
            "do_el0_svc_compat",
            adrp.context("no reference to the table")?,
        ),
        ("vectors", 0x88),
    ];
    let mut details = Vec::new();
    for (symbol, distance) in places {
        let address = guest.symbol(symbol)? + distance;
        let mut debugger = guest.debugger()?;
        let unit = debugger.read(address)?;
        let byte = debugger.physical(address)? + 1;
        debugger.write(address, unit ^ 0x100)?;
        let old = unit as u32;
        let new = unit as u32 ^ 0x100;
        details.push(format!(
            "{byte:#x} ({symbol}+{distance:#x}: expected {old:#x}, found {new:#x})"
        ));
    }
    for detail in details {
        guest.expect_finding(Source::KERNEL_CODE, &detail)?;
    }
    Ok(())
}

/// Linux loads both of these, since it does not insist on signatures. Each is a harmless driver.
fn in_module_files(guest: &mut Guest) -> Result<()> {
    guest.run("rmmod dummy && insmod /renamed.ko && insmod /altered.ko")?;
    for detail in [
        "(other: the boot image knows no module of that name)",
        "(dummy: its code or constants differ from its file's)",
    ] {
        guest.expect_finding(Source::UNKNOWN_MODULE, detail)?;
    }
    guest.run("rmmod other dummy && modprobe dummy").map(drop)
}

/// Swaps one of ext4's operations for another function of the kernel. No such disk is mounted.
pub fn in_file_operations(guest: &mut Guest) -> Result<()> {
    const LLSEEK: u64 = 0x10;
    let table = guest.run("grep -w ext4_file_operations /proc/kallsyms | cut -c -16")?;
    let entry = u64::from_str_radix(&table, 16)? + LLSEEK;
    let other = guest.symbol("noop_llseek")?;
    let old = guest.debugger()?.read(entry)?;
    guest.debugger()?.write(entry, other)?;
    let values = format!(": expected {old:#x}, found {other:#x})");
    let line = guest.expect_finding(Source::MODULE_DATA, &values)?;
    assert!(line.contains("(ext4, constant 0x"), "{line}");
    Ok(())
}

/// The last two pages of the range are page tables, which Linux uses by their physical addresses.
fn in_mappings(guest: &mut Guest) -> Result<()> {
    let watched = guest.header.watched;
    let last = guest.text + watched.size - PAGE;
    let page = watched.end() - PAGE;
    let redirected = format!("expected page {page:#x}, found {:#x})", page ^ PAGE);
    for (address, bits, detail) in [
        (last, PAGE, redirected.as_str()),
        (
            last - PAGE,
            READ_ONLY,
            "expected read-only, found writable)",
        ),
    ] {
        guest.debugger()?.flip_in_entry(address, bits)?;
        let line = guest.expect_finding(Source::KERNEL_MAPPING, detail)?;
        assert!(line.contains(&format!("address {address:#x} ")), "{line}");
        guest.debugger()?.flip_in_entry(address, bits)?;
    }
    Ok(())
}

/// Under KPTI, which KASLR turns on unless the CPU has no need of it, user space has its own tables.
fn in_user_tables(guest: &mut Guest) -> Result<()> {
    let mut at = guest.header.watched.end() - 2 * PAGE;
    let mut entry = at;
    for _ in 0..4 {
        let table = entry & ADDRESS;
        let bytes = guest.read_memory(table, PAGE as usize)?;
        let entries = bytes
            .as_chunks()
            .0
            .iter()
            .map(|&entry| u64::from_le_bytes(entry));
        let mut used = (table..)
            .step_by(8)
            .zip(entries)
            .filter(|(_, entry)| *entry != 0);
        (at, entry) = used.next().context("no trampoline")?;
    }
    let vacant = at ^ (PAGE / 2);
    for (at, value, old, source, text) in [
        (
            at,
            entry ^ READ_ONLY,
            entry,
            Source::KERNEL_MAPPING,
            "found writable)",
        ),
        (
            vacant,
            entry,
            0,
            Source::UNKNOWN_CODE,
            "map more than the trampoline)",
        ),
    ] {
        guest.write_memory(at, value.as_bytes())?;
        guest.expect_finding(source, text)?;
        guest.write_memory(at, old.as_bytes())?;
    }
    Ok(())
}

/// These are only reported once they have lasted, so they are made together.
fn in_records(guest: &mut Guest) -> Result<()> {
    let modules = guest.header.modules;
    let processes = guest.header.processes;
    let module = guest.address_in("/sys/module/veth/sections/.gnu.linkonce.this_module")?;
    let data =
        guest.address_in("/sys/module/dummy/sections/.gnu.linkonce.this_module")? & !(PAGE - 1);
    let constants = guest.text + guest.header.watched.size - PAGE;
    // The outer two keep Linux from touching the links of the others.
    let ids = guest.run("(for i in 1 2 3 4; do sleep 999 >/dev/null & echo $!; done)")?;
    let ids = Vec::from_iter(ids.lines().map(str::parse::<u32>));
    let unlisted = ids[1].clone()?;
    let unnumbered = ids[2].clone()?;
    guest.run(&format!(
        "for p in {unlisted} {unnumbered}; do until grep -qx sleep /proc/$p/comm; do :; done; done"
    ))?;
    let head = guest.text + processes.init_task + processes.list;

    let mut debugger = guest.debugger()?;
    let mut task = |id: u32| {
        let mut link = debugger.read(head)?;
        while link != head {
            if debugger.read(link - processes.list + processes.id)? as u32 == id {
                return Ok(link - processes.list);
            }
            link = debugger.read(link)?;
        }
        bail!("there is no process {id}")
    };
    let tasks = [task(unlisted)?, task(unnumbered)?];
    debugger.unlink(tasks[0] + processes.list)?;
    let slot = debugger.read(tasks[1] + processes.pid_link + 8)?;
    debugger.write(slot, 0)?;
    debugger.unlink(module + modules.list)?;
    debugger.flip_in_entry(data, KERNEL_NEVER_EXECUTES)?;
    debugger.flip_in_entry(constants, KERNEL_NEVER_EXECUTES)?;
    let data_page = debugger.physical(data)?;
    let constants_page = debugger.physical(constants)?;
    drop(debugger);

    let [first, second] = tasks;
    for (source, text) in [
        (
            Source::HIDDEN_PROCESS,
            format!("{first:#x} (process {unlisted}, sleep, is not in the task list)"),
        ),
        (
            Source::HIDDEN_PROCESS,
            format!("{second:#x} (process {unnumbered}, sleep, is not in the table of IDs)"),
        ),
        (
            Source::HIDDEN_MODULE,
            format!("{module:#x} (veth is running, but is not in the list)"),
        ),
        (
            Source::UNKNOWN_CODE,
            format!("{data:#x} (page {data_page:#x} is writable too)"),
        ),
        (
            Source::UNKNOWN_CODE,
            format!("{constants:#x} (page {constants_page:#x} was allocated by "),
        ),
    ] {
        guest.expect_finding(source, &text)?;
    }
    // Left out of the list, the module's code would in time be unknown too.
    let mut debugger = guest.debugger()?;
    let link = module + modules.list;
    let next = debugger.read(link)?;
    let previous = debugger.read(link + 8)?;
    debugger.write(previous, link)?;
    debugger.write(next + 8, link)
}

/// The findings before this show that a sweep has seen the module.
fn in_module_constants(guest: &mut Guest) -> Result<()> {
    let note = guest.address_in("/sys/module/dummy/sections/.note.gnu.build-id")? & !7;
    let unit = guest.debugger()?.read(note + 16)?;
    guest.debugger()?.write(note + 16, unit ^ 1)?;
    let text = format!("{:#x} (dummy, constant 0x", note + 16);
    guest.expect_finding(Source::MODULE_DATA, &text).map(drop)
}

fn in_module_code(guest: &mut Guest) -> Result<()> {
    let module = guest.address_in("/sys/module/dummy/sections/.gnu.linkonce.this_module")?;
    let exit = guest.address_in("/sys/module/dummy/sections/.exit.text")?;
    let field = module + guest.header.modules.text.base;
    let mut debugger = guest.debugger()?;
    let unit = debugger.read(exit)?;
    let offset = exit - debugger.read(field)?;
    debugger.write(exit, unit ^ 1)?;
    drop(debugger);
    let old = unit as u32;
    let new = unit as u32 ^ 1;
    let text = format!("{exit:#x} (dummy+{offset:#x}: expected {old:#x}, found {new:#x})");
    guest.expect_finding(Source::MODULE_CODE, &text).map(drop)
}

/// A debugger cannot write these, so one core is sent to a few instructions that do, and stays.
pub fn in_registers(guest: &mut Guest) -> Result<()> {
    const CORE: u32 = 1;
    const MRS_X0: u32 = 0xD538_0000;
    const MSR_X0: u32 = 0xD518_0000;
    /// `eor x0, x0, xN`, with N from bit 16.
    const EOR_X0: u32 = 0xCA00_0000;
    const WAIT_FOR_EVER: [u32; 2] = [0xD503_207F, 0x17FF_FFFF];
    const EL1_MASKED: u64 = 0x3C5;

    // A copy of the top-level table goes over the names of symbols, which Linux is done with.
    let Guest { header, text, .. } = *guest;
    let root = header.watched.end();
    let copy = (header.watched.start + header.symbols.names).next_multiple_of(PAGE);
    let changes = [
        ("VBAR_EL1", 0xC000, 1 << 30),
        ("TTBR1_EL1", 0x2020, root ^ copy),
        ("TCR_EL1", 0x2040, 1 << 24),
        ("SCTLR_EL1", 0x1000, 1 << 12),
        ("MAIR_EL1", 0xA200, 0x44 << 56),
    ];
    let invert = |((_, number, _), x): (&(_, u32, _), u32)| {
        [MRS_X0 | number, EOR_X0 | x << 16, MSR_X0 | number]
    };
    let code = Vec::from_iter(
        changes
            .iter()
            .zip(1..)
            .flat_map(invert)
            .chain(WAIT_FOR_EVER),
    );
    let fixture = guest.symbol("__arm64_sys_acct")?;

    let in_kernel = text + PAGE * 4..text + u64::from(header.code_size);
    let mut debugger = loop {
        let mut debugger = guest.debugger()?;
        if in_kernel.contains(&debugger.paused.register(CORE, "pc")?) {
            break debugger;
        }
    };
    let at = debugger.physical(fixture)?;
    let paused = &mut debugger.paused;
    let table = paused.read_memory(root, PAGE as usize)?;
    paused.write_memory(copy, &table)?;
    paused.write_memory(at, code.as_bytes())?;
    for ((.., bits), x) in changes.iter().zip(1..) {
        paused.set_register(CORE, &format!("x{x}"), *bits)?;
    }
    paused.set_register(CORE, "cpsr", EL1_MASKED)?;
    paused.set_register(CORE, "pc", fixture)?;
    drop(debugger);

    for (name, ..) in changes {
        guest.expect_finding(
            Source::CORE_REGISTER,
            &format!("({name} of core {CORE}: expected"),
        )?;
    }
    Ok(())
}
