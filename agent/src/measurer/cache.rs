//! The part of an LSM program that gets a file's digest, and keeps it while the file cannot have
//! changed.
//!
//! A digest is kept with its inode, beside a stamp of the size and the time of change. These change
//! a file and leave its stamp, so each is ruled out:
//!
//! - A write within the clock's step, or through a mapping that is already dirty. So the time must
//!   be in the past, and nobody may have the file open for writing.
//! - A write to a memfd, whose writers are not counted. So the file must have a name.
//! - A write through a mapping of a file in memory. So its stamp has the count of such mappings.
//! - A write to a layer under an overlay. So the stamp is that of the file in the layer.
//! - Whatever a FUSE server does. So its files are hashed every time.

use std::mem::offset_of;

use anyhow::{Context, Result};
use bartizan_btf::kind;
use bartizan_ebpf::InodeStorage;
use bartizan_ebpf::assembler::Register::{Frame, R0, R1, R2, R3, R4};
use bartizan_ebpf::assembler::Size::{U32, U64};
use bartizan_ebpf::assembler::{Helper, Is, Label, Operation, Register};

use super::shared::Counters;
use super::writer::{DIGEST, DIGEST_SIZE, SCRATCH, Writer};

/// Registers that last across calls. The caller sets the first two.
pub const FILE: Register = Register::R6;
pub const INODE: Register = Register::R7;
/// The inode that holds the bytes, which under an overlay is another.
const REAL: Register = Register::R8;
const CANDIDATE: Register = Register::R9;

/// An entry, as it is put together on the stack: the stamp, and then the digest.
const SECONDS: i16 = SCRATCH;
const NANOSECONDS: i16 = SCRATCH + 8;
const SIZE: i16 = SCRATCH + 16;
const NUMBER: i16 = SCRATCH + 24;
const MAPPINGS: i16 = SCRATCH + 32;
const STAMP_SIZE: i16 = 40;

/// From `linux/magic.h`.
const OVERLAY: u32 = 0x794C_7630;
const FUSE: u32 = 0x6573_5546;
pub const HUGETLBFS: u32 = 0x9584_58F6;
const IN_MEMORY: [u32; 3] = [0x0102_1994, 0x8584_58F6, HUGETLBFS];

const HASH_ALGO_SHA256: i32 = 4;
const BPF_LOCAL_STORAGE_GET_F_CREATE: i32 = 1;

const SECOND: i32 = 1_000_000_000;
/// More than the step of Linux's coarse clock.
const STEP: i32 = 20_000_000;
/// More than that of FAT's times, and than the leap seconds by which the hooks' clock is ahead.
const LONG_AGO: u64 = 100 * SECOND as u64;

pub struct Cache(InodeStorage);

impl Cache {
    pub fn new() -> Result<Self> {
        let storage = InodeStorage::new((STAMP_SIZE + DIGEST_SIZE) as u32);
        storage.map(Self).context("cannot make an eBPF map")
    }

    /// Leaves the kept digest of [`FILE`] in [`DIGEST`]. Goes to `changed` if none has its stamp, or
    /// to `unsteady` if a stamp would prove nothing.
    pub fn look_up(&self, writer: &mut Writer, changed: Label, unsteady: Label) -> Result<()> {
        find_real_inode(writer, unsteady)?;
        stamp(writer, unsteady)?;
        writer.code.set(R3, 0);
        writer.code.set(R4, 0);
        self.call(writer, Helper::InodeStorageGet);
        writer.code.jump_if(R0, Is::Equal, 0, changed);
        for word in (0..STAMP_SIZE).step_by(8) {
            writer.code.load(U64, R1, R0, word);
            writer.code.load(U64, R2, Frame, SCRATCH + word);
            writer.code.jump_if(R1, Is::Unequal, R2, changed);
        }
        writer.copy_digest(DIGEST, R0, STAMP_SIZE);
        Ok(())
    }

    fn call(&self, writer: &mut Writer, helper: Helper) {
        writer.code.set_map(R1, self.0.fd());
        writer.code.set(R2, INODE);
        writer.code.call(helper);
    }

    /// Counts a mapping that can write to [`INODE`], if a stamp might miss that. Ends at `done`.
    pub fn note_shared_mapping(&self, writer: &mut Writer, done: Label) -> Result<()> {
        let counts = writer.code.label();
        writer.field(U32, R0, INODE, "inode.i_nlink")?;
        writer.code.jump_if(R0, Is::Equal, 0, done);
        file_system(writer, INODE)?;
        for magic in IN_MEMORY {
            writer.code.jump_if_word(R0, Is::Equal, magic, counts);
        }
        writer.code.jump_if_word(R0, Is::Unequal, OVERLAY, done);
        writer.code.place(counts);
        writer.count(offset_of!(Counters, shared_mappings));
        Ok(())
    }

    /// Leaves the digest of [`FILE`] in [`DIGEST`], or goes to `failed`.
    pub fn digest(&self, writer: &mut Writer, failed: Label) -> Result<()> {
        let [changed, unsteady, hash, done] = [(); 4].map(|()| writer.code.label());
        self.look_up(writer, changed, unsteady)?;
        writer.code.jump(done);

        writer.code.place(changed);
        jump_if_settled(writer, hash, unsteady);
        // No file has this stamp, so the entry will never match.
        writer.code.place(unsteady);
        for word in (0..STAMP_SIZE).step_by(8) {
            writer.put(SCRATCH + word, -1);
        }

        writer.code.place(hash);
        writer.code.set(R1, FILE);
        writer.code.point(R2, Frame, DIGEST);
        writer.code.set(R3, i32::from(DIGEST_SIZE));
        writer.code.call(Helper::ImaFileHash);
        (writer.code).jump_if(R0, Is::Unequal, HASH_ALGO_SHA256, failed);
        writer.count_hash();

        // An entry is replaced whole, so no reader pairs one stamp with another's digest.
        writer.copy_digest(SCRATCH + STAMP_SIZE, Frame, DIGEST);
        self.call(writer, Helper::InodeStorageDelete);
        writer.code.point(R3, Frame, SCRATCH);
        writer.code.set(R4, BPF_LOCAL_STORAGE_GET_F_CREATE);
        self.call(writer, Helper::InodeStorageGet);
        writer.code.place(done);
        Ok(())
    }
}

/// Leaves the magic number of the inode's file system in R0.
pub fn file_system(writer: &mut Writer, inode: Register) -> Result<()> {
    writer.field(U64, R0, inode, "inode.i_sb")?;
    writer.field(U64, R0, R0, "super_block.s_magic")
}

/// Sets [`REAL`], or goes to `unknown`.
///
/// An overlay's file holds the layer's file, directly or, from Linux 6.13, at the start of a
/// structure. Overlayfs is a module, whose types are not known yet. So a candidate is accepted only
/// if it points back at the overlay's own name for the file.
fn find_real_inode(writer: &mut Writer, unknown: Label) -> Result<()> {
    let [found, done] = [(); 2].map(|()| writer.code.label());
    let id = |kind, name| {
        let id = writer.types.id(kind, name);
        id.with_context(|| format!("the kernel has no `{name}`"))
    };
    let cast = id(kind::FUNCTION, "bpf_rdonly_cast")?;
    let pointers = id(kind::STRUCT, "list_head")?;
    let (file, name) = match writer.offset(&[("backing_file.user_path.dentry", 8)]) {
        Ok(name) => (id(kind::STRUCT, "backing_file")?, name),
        // Before 6.7, the layer's file bears the overlay's path.
        Err(_) => (
            id(kind::STRUCT, "file")?,
            writer.offset(&[("file.f_path.dentry", 8)])?,
        ),
    };
    let view_as = |writer: &mut Writer, structure: u32| {
        writer.code.set(R1, CANDIDATE);
        writer.code.set(R2, structure.cast_signed());
        writer.code.call_kernel(cast);
    };
    let try_candidate = |writer: &mut Writer| {
        view_as(writer, file);
        writer.code.load(U64, R1, R0, name);
        writer.field(U64, R2, FILE, "file.f_path.dentry")?;
        writer.code.jump_if(R1, Is::Equal, R2, found);
        anyhow::Ok(())
    };

    writer.code.set(REAL, INODE);
    file_system(writer, INODE)?;
    writer.code.jump_if_word(R0, Is::Unequal, OVERLAY, done);
    writer.field(U64, CANDIDATE, FILE, "file.private_data")?;
    try_candidate(writer)?;
    view_as(writer, pointers);
    writer.field(U64, CANDIDATE, R0, "list_head.next")?;
    try_candidate(writer)?;
    writer.code.jump(unknown);

    writer.code.place(found);
    writer.field(U64, REAL, R0, "file.f_inode")?;
    writer.code.place(done);
    Ok(())
}

/// Puts the stamp of [`REAL`] on the stack, or goes to `unsteady` if a stamp would prove nothing.
fn stamp(writer: &mut Writer, unsteady: Label) -> Result<()> {
    let [in_memory, counted] = [(); 2].map(|()| writer.code.label());
    writer.put(MAPPINGS, 0);
    file_system(writer, REAL)?;
    for magic in [FUSE, OVERLAY] {
        writer.code.jump_if_word(R0, Is::Equal, magic, unsteady);
    }
    for magic in IN_MEMORY {
        writer.code.jump_if_word(R0, Is::Equal, magic, in_memory);
    }
    writer.code.jump(counted);
    writer.code.place(in_memory);
    writer.code.set_block(R1, writer.shared.counters.fd());
    let mappings = offset_of!(Counters, shared_mappings) as i16;
    writer.code.load(U64, R0, R1, mappings);
    writer.code.store(U64, Frame, MAPPINGS, R0);
    writer.code.place(counted);

    let seconds = writer.offset(&[
        ("inode.i_ctime_sec", 8),
        ("inode.__i_ctime.tv_sec", 8),
        ("inode.i_ctime.tv_sec", 8),
    ])?;
    let size = writer.offset(&[("inode.i_size", 8)])?;
    let number = writer.offset(&[("inode.i_ino", 8)])?;
    for (field, place) in [(seconds, SECONDS), (size, SIZE), (number, NUMBER)] {
        writer.code.load(U64, R0, REAL, field);
        writer.code.store(U64, Frame, place, R0);
    }
    let nanoseconds = writer.offset(&[
        ("inode.i_ctime_nsec", 4),
        ("inode.__i_ctime.tv_nsec", 8),
        ("inode.i_ctime.tv_nsec", 8),
    ])?;
    writer.code.load(U32, R0, REAL, nanoseconds);
    // From 6.13, the top bit says that someone has read the time.
    writer.code.apply(Operation::And, R0, i32::MAX);
    writer.code.store(U64, Frame, NANOSECONDS, R0);

    writer.field(U32, R0, REAL, "inode.i_nlink")?;
    writer.code.jump_if(R0, Is::Equal, 0, unsteady);
    // It is negative while writing is denied, as it is for a running program.
    writer.field(U32, R0, REAL, "inode.i_writecount.counter")?;
    writer.code.apply(Operation::Subtract, R0, 1);
    writer.code.jump_if(R0, Is::Below, i32::MAX, unsteady);
    Ok(())
}

/// Goes to `settled` if the next change will get another time than the stamp's.
///
/// The only wall clock that a hook has is TAI, which is ahead by an unknown number of whole seconds.
/// So a recent time is judged by its fraction of a second alone.
fn jump_if_settled(writer: &mut Writer, settled: Label, unsettled: Label) {
    let age = R0;
    writer.code.call(Helper::KtimeGetTaiNs);
    writer.code.load(U64, R1, Frame, SECONDS);
    writer.code.apply(Operation::Multiply, R1, SECOND);
    writer.code.apply(Operation::Subtract, age, R1);
    writer.code.load(U64, R2, Frame, NANOSECONDS);
    writer.code.apply(Operation::Subtract, age, R2);

    // With this added, a time that is far in the future counts as a large age too.
    writer.code.set_wide(R1, LONG_AGO);
    writer.code.apply(Operation::Add, age, R1);
    writer.code.apply(Operation::Add, R1, R1);
    writer.code.jump_if(age, Is::Above, R1, settled);
    writer.code.jump_if(R2, Is::Equal, 0, unsettled);
    writer.code.apply(Operation::Remainder, age, SECOND);
    writer.code.jump_if(age, Is::Above, STEP, settled);
}
