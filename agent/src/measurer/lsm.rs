//! The BPF LSM programs: one for each way in which the kernel makes a file's bytes executable.
//!
//! They run in the caller's own context, whatever its namespaces and the file system. Opening or
//! reading a file meets none of them. What cannot be hashed is refused.

use std::mem::offset_of;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use bartizan_abi::hooks::{Hooks, PATH_ROOM};
use bartizan_btf::{Types, kind};
use bartizan_ebpf::assembler::Register::{Frame, R0, R1, R2, R3};
use bartizan_ebpf::assembler::Size::{U8, U16, U32, U64};
use bartizan_ebpf::assembler::{Helper, Is, Label, Operation, Register};
use bartizan_ebpf::{Kind, Program};
use nix::libc;

use super::cache::{Cache, FILE, HUGETLBFS, INODE, file_system};
use super::shared::{Counters, Shared};
use super::writer::{PATH, Writer};

/// The kernel's own constants, which BTF does not have.
const VM_EXEC: u32 = 4;
const FMODE_WRITE: u32 = 2;
/// Marks the inode behind shared anonymous memory and System V's.
const S_PRIVATE: u32 = 1 << 9;
/// The number of `finit_module` for 64-bit programs, and for 32-bit ones.
const FINIT_MODULE: [u32; 2] = [273, 379];
/// What the kernel calls the file behind anonymous huge pages.
const HUGE_PAGES: &[u8] = b"anon_hugepage";
/// A last name that is shorter than this lies in its `dentry`.
const INLINE_NAME: i16 = 32;
/// The largest file that is hashed. Nothing can interrupt that, and a sparse file can have any size.
const LARGEST_FILE: i32 = i32::MAX;

type Write = fn(&mut Writer, &Cache) -> Result<()>;

/// For each of [`Hooks::STUBS`], its program and whether that may sleep, as reading a file does.
const PROGRAMS: [(Write, bool); Hooks::STUBS.len()] = [
    (executed, true),
    (mapped, true),
    (made_executable, false),
    (read_by_kernel, true),
    (loaded_from_memory, false),
    (found_unsigned, false),
];

pub fn attach(types: &Types, shared: &Shared) -> Result<Vec<OwnedFd>> {
    let cache = Cache::new()?;
    let attach = |name: &str, (write, sleeps): (Write, bool)| {
        let mut writer = Writer::new(types, shared);
        write(&mut writer, &cache)?;
        let stub = (types.id(kind::FUNCTION, name)).context("the kernel has no such hook")?;
        anyhow::Ok(Program::load(Kind::Lsm { stub, sleeps }, &writer.finish())?.attach()?)
    };
    let hooks = Hooks::STUBS.into_iter().zip(PROGRAMS);
    hooks
        .map(|(name, program)| attach(name, program).context(name))
        .collect()
}

/// Loads a hook's argument. R1 points at them until the first call.
fn argument(writer: &mut Writer, to: Register, index: i16) {
    writer.code.load(U64, to, R1, 8 * index);
}

fn constant(writer: &Writer, name: &str) -> Result<u32> {
    let value = writer.types.constant(name);
    Ok(value.with_context(|| format!("the kernel has no `{name}`"))? as u32)
}

fn allow_unless_set(writer: &mut Writer, register: Register, bit: u32) {
    writer.code.apply(Operation::And, register, bit as i32);
    writer.code.jump_if(register, Is::Equal, 0, writer.allow);
}

/// `bprm_check_security(bprm)`: a program or a script, and then any interpreter that a script names.
fn executed(writer: &mut Writer, cache: &Cache) -> Result<()> {
    argument(writer, R0, 0);
    writer.field(U64, FILE, R0, "linux_binprm.file")?;
    writer.field(U64, INODE, FILE, "file.f_inode")?;
    measure(writer, cache, writer.refuse)
}

/// `mmap_file(file, requested, protection, flags)`: a program's segments, its loader and libraries.
fn mapped(writer: &mut Writer, cache: &Cache) -> Result<()> {
    let [protection, flags] = [Register::R8, R0];
    let unchanging = writer.code.label();
    argument(writer, FILE, 0);
    writer.code.jump_if(FILE, Is::Equal, 0, writer.allow);
    argument(writer, protection, 2);
    argument(writer, flags, 3);
    writer.field(U64, INODE, FILE, "file.f_inode")?;

    // `mprotect` can make any shared mapping of such a file writable.
    writer.code.apply(Operation::And, flags, libc::MAP_SHARED);
    writer.code.jump_if(flags, Is::Equal, 0, unchanging);
    writer.field(U32, R0, FILE, "file.f_mode")?;
    writer.code.apply(Operation::And, R0, FMODE_WRITE as i32);
    writer.code.jump_if(R0, Is::Equal, 0, unchanging);
    cache.note_shared_mapping(writer, unchanging)?;

    writer.code.place(unchanging);
    allow_unless_set(writer, protection, libc::PROT_EXEC as u32);
    allow_anonymous(writer)?;
    measure(writer, cache, writer.refuse)
}

/// `file_mprotect(area, requested, protection)`. The address space is locked, so the file cannot be
/// read. It is judged by its kept digest, as after text relocations, and without one is unknown.
fn made_executable(writer: &mut Writer, cache: &Cache) -> Result<()> {
    let [unknown, named] = [(); 2].map(|()| writer.code.label());
    argument(writer, R0, 2);
    allow_unless_set(writer, R0, libc::PROT_EXEC as u32);
    argument(writer, R2, 0);
    writer.field(U64, R0, R2, "vm_area_struct.vm_flags")?;
    (writer.code).jump_if_word(R0, Is::Overlapping, VM_EXEC, writer.allow);
    writer.field(U64, FILE, R2, "vm_area_struct.vm_file")?;
    writer.code.jump_if(FILE, Is::Equal, 0, writer.allow);
    writer.field(U64, INODE, FILE, "file.f_inode")?;
    allow_anonymous(writer)?;
    writer.put_unknown_digest();
    cache.look_up(writer, unknown, unknown)?;
    writer.allow_if_listed();

    // The kernel gives this hook no path. The last name is enough to exclude a JIT's memfd.
    writer.code.place(unknown);
    writer.put_path("a file that mprotect made executable");
    let name = last_name(writer)?;
    (writer.code).jump_if(R0, Is::Above, i32::from(INLINE_NAME - 1), named);
    for index in 0..INLINE_NAME {
        writer.code.load(U8, R0, R2, name + index);
        writer.code.store(U8, Frame, PATH + 1 + index, R0);
    }
    writer.code.place(named);
    writer.list();
    Ok(())
}

/// Leaves the `dentry` of [`FILE`] in R2 and its name's length in R0. Returns where a short name is.
fn last_name(writer: &mut Writer) -> Result<i16> {
    writer.field(U64, R2, FILE, "file.f_path.dentry")?;
    writer.field(U32, R0, R2, "dentry.d_name.len")?;
    writer.offset(&[
        ("dentry.d_shortname.string", 40),
        ("dentry.d_iname", 40),
        ("dentry.d_iname", 32),
    ])
}

/// `kernel_read_file(file, purpose, _)`: a module, whatever its name or compression.
fn read_by_kernel(writer: &mut Writer, cache: &Cache) -> Result<()> {
    let [module, refused] = [(); 2].map(|()| writer.code.label());
    argument(writer, FILE, 0);
    argument(writer, R0, 1);
    if let Some(compressed) = writer.types.constant("READING_MODULE_COMPRESSED") {
        (writer.code).jump_if_word(R0, Is::Equal, compressed as u32, module);
    }
    let plain = constant(writer, "READING_MODULE")?;
    (writer.code).jump_if_word(R0, Is::Unequal, plain, writer.allow);
    writer.code.place(module);
    writer.field(U64, INODE, FILE, "file.f_inode")?;
    measure(writer, cache, refused)?;

    writer.code.place(refused);
    writer.code.call(Helper::GetCurrentPidTgid);
    writer.code.set_block(R1, writer.shared.counters.fd());
    let thread = offset_of!(Counters, refused_thread) as i16;
    writer.code.store(U64, R1, thread, R0);
    Ok(())
}

/// `kernel_load_data(purpose, _)`: a module with no file to hash, which the monitor alone can judge.
/// It has to be signed, and BusyBox must not get a module in this way after its file was refused.
fn loaded_from_memory(writer: &mut Writer, _: &Cache) -> Result<()> {
    argument(writer, R0, 0);
    let module = constant(writer, "LOADING_MODULE")?;
    (writer.code).jump_if_word(R0, Is::Unequal, module, writer.allow);
    if writer.types.has_function("mod_verify_sig") {
        writer.code.call(Helper::GetCurrentPidTgid);
        writer.code.set_block(R1, writer.shared.counters.fd());
        let thread = offset_of!(Counters, refused_thread) as i16;
        writer.code.load(U64, R1, R1, thread);
        writer.code.jump_if(R0, Is::Unequal, R1, writer.allow);
    }
    Ok(())
}

/// `locked_down(reason)`, which the kernel calls for a module with no valid signature.
fn found_unsigned(writer: &mut Writer, _: &Cache) -> Result<()> {
    argument(writer, R0, 0);
    let unsigned = constant(writer, "LOCKDOWN_MODULE_SIGNATURE")?;
    (writer.code).jump_if_word(R0, Is::Unequal, unsigned, writer.allow);
    writer.code.call(Helper::GetCurrentTaskBtf);
    writer.code.set(R1, R0);
    writer.code.call(Helper::TaskPtRegs);
    writer.field(U32, R0, R0, "pt_regs.syscallno")?;
    for number in FINIT_MODULE {
        (writer.code).jump_if_word(R0, Is::Equal, number, writer.allow);
    }
    Ok(())
}

/// Passes memory that only looks like a file, such as `/dev/zero`'s. That is a JIT's business.
fn allow_anonymous(writer: &mut Writer) -> Result<()> {
    writer.field(U32, R0, INODE, "inode.i_flags")?;
    (writer.code).jump_if_word(R0, Is::Overlapping, S_PRIVATE, writer.allow);
    file_type(writer)?;
    (writer.code).jump_if_word(R0, Is::Equal, libc::S_IFCHR, writer.allow);

    let is_file = writer.code.label();
    file_system(writer, INODE)?;
    (writer.code).jump_if_word(R0, Is::Unequal, HUGETLBFS, is_file);
    writer.field(U32, R0, INODE, "inode.i_nlink")?;
    writer.code.jump_if(R0, Is::Unequal, 0, is_file);
    let name = last_name(writer)?;
    (writer.code).jump_if(R0, Is::Unequal, HUGE_PAGES.len() as i32, is_file);
    for (at, &byte) in (name..).zip(HUGE_PAGES) {
        writer.code.load(U8, R0, R2, at);
        (writer.code).jump_if(R0, Is::Unequal, i32::from(byte), is_file);
    }
    writer.code.jump(writer.allow);
    writer.code.place(is_file);
    Ok(())
}

fn file_type(writer: &mut Writer) -> Result<()> {
    writer.field(U16, R0, INODE, "inode.i_mode")?;
    writer.code.apply(Operation::And, R0, libc::S_IFMT as i32);
    Ok(())
}

/// Has [`FILE`] listed and allows it, or goes on at `refused`, which must come next.
fn measure(writer: &mut Writer, cache: &Cache, refused: Label) -> Result<()> {
    let [unhashed, named] = [(); 2].map(|()| writer.code.label());
    // A disk would be hashed as an empty file.
    file_type(writer)?;
    (writer.code).jump_if_word(R0, Is::Unequal, libc::S_IFREG, refused);
    writer.put_unknown_digest();
    writer.field(U64, R0, INODE, "inode.i_size")?;
    writer.code.jump_if(R0, Is::Above, LARGEST_FILE, unhashed);
    cache.digest(writer, refused)?;
    writer.allow_if_listed();

    writer.code.place(unhashed);
    let path = writer.offset(&[("file.f_path", 16)])?;
    writer.code.point(R1, FILE, path);
    writer.code.point(R2, Frame, PATH);
    writer.code.set(R3, PATH_ROOM as i32);
    writer.code.call(Helper::DPath);
    (writer.code).jump_if(R0, Is::Below, PATH_ROOM as i32 + 1, named);
    writer.put_path("a path that is too long");
    writer.code.place(named);
    writer.list();
    Ok(())
}
