//! The hook for kernels that cannot attach to the LSM: a kprobe where IMA adds an entry to its list.
//!
//! IMA hashes each file that is about to run and remembers which have changed, and it would extend a
//! TPM at this point. A kprobe cannot fail the call, so nothing is refused.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use bartizan_abi::hooks::{Hooks, PATH_ROOM};
use bartizan_btf::Types;
use bartizan_ebpf::assembler::Register::{Frame, R0, R1, R2, R3, R6, R7};
use bartizan_ebpf::assembler::Size::{U8, U32, U64};
use bartizan_ebpf::assembler::{Helper, Is, Operation, Register};
use bartizan_ebpf::{Kind, Program};
use nix::mount::{MsFlags, mount, umount};

use super::shared::Shared;
use super::writer::{DIGEST, DIGEST_SIZE, PATH, SCRATCH, Writer};

/// The template fixes the form of the digest.
const POLICY: &str = "\
measure func=BPRM_CHECK template=ima-ng
measure func=MMAP_CHECK mask=MAY_EXEC template=ima-ng
measure func=MODULE_CHECK template=ima-ng
";
const SECURITY_FOLDER: &str = "/sys/kernel/security";
/// What precedes the digest in the template's first field.
const ALGORITHM: &[u8] = b"sha256:\0";

/// Where the probed function's arguments are among the saved registers.
const ENTRY: i16 = 0;
const IS_VIOLATION: i16 = 8;
const FILE_NAME: i16 = 32;

pub fn attach(types: &Types, shared: &Shared) -> Result<OwnedFd> {
    let mut writer = Writer::new(types, shared);
    write_program(&mut writer)?;
    let program = Program::load(Kind::Kprobe, &writer.finish())?;
    let probe = (program.probe(&CString::new(Hooks::PROBED)?)).context("cannot set a kprobe")?;
    load_policy().context("cannot give IMA its policy, which may have been given another")?;
    Ok(probe)
}

fn load_policy() -> Result<()> {
    let was_mounted = fs::exists(Path::new(SECURITY_FOLDER).join("lsm"))?;
    if !was_mounted {
        let kind = Some("securityfs");
        mount(kind, SECURITY_FOLDER, kind, MsFlags::empty(), None::<&str>)?;
    }
    let path = Path::new(SECURITY_FOLDER).join("ima/policy");
    (File::options().write(true).open(path)?).write_all(POLICY.as_bytes())?;
    if !was_mounted {
        umount(SECURITY_FOLDER)?;
    }
    Ok(())
}

fn write_program(writer: &mut Writer) -> Result<()> {
    let [registers, source] = [R6, R7];
    let [hashed, named] = [(); 2].map(|()| writer.code.label());
    let fields = writer.offset(&[("ima_template_entry.template_data", 0)])?;
    let data = fields + writer.offset(&[("ima_field_data.data", 8)])?;
    let length = fields + writer.offset(&[("ima_field_data.len", 4)])?;

    // A violation says only that a measured file is open for writing.
    writer.code.set(registers, R1);
    writer.code.load(U64, R0, registers, IS_VIOLATION);
    writer.code.jump_if_word(R0, Is::Unequal, 0, writer.allow);

    writer.put_unknown_digest();
    writer.code.load(U64, source, registers, ENTRY);
    read(writer, Helper::ProbeReadKernel, SCRATCH, 8, source, length);
    writer.code.load(U32, R0, Frame, SCRATCH);
    let expected = ALGORITHM.len() as u32 + DIGEST_SIZE as u32;
    writer.code.jump_if_word(R0, Is::Unequal, expected, hashed);
    read(writer, Helper::ProbeReadKernel, SCRATCH, 8, source, data);
    writer.code.load(U64, source, Frame, SCRATCH);
    let skip = ALGORITHM.len() as i16;
    read(
        writer,
        Helper::ProbeReadKernel,
        DIGEST,
        DIGEST_SIZE,
        source,
        skip,
    );
    writer.count_hash();
    writer.code.place(hashed);

    // A file on no mount, such as a memfd, has only its last name.
    let room = PATH_ROOM as i16;
    writer.code.load(U64, source, registers, FILE_NAME);
    read(writer, Helper::ProbeReadKernelStr, PATH, room, source, 0);
    writer.code.load(U8, R0, Frame, PATH);
    writer.code.jump_if(R0, Is::Equal, i32::from(b'/'), named);
    writer.code.set(R0, i32::from(b'/'));
    writer.code.store(U8, Frame, PATH, R0);
    read(
        writer,
        Helper::ProbeReadKernelStr,
        PATH + 1,
        room - 1,
        source,
        0,
    );
    writer.code.place(named);
    writer.list();
    Ok(())
}

/// Copies `length` bytes from `base + offset` to the stack, or zeros if they cannot be read.
fn read(writer: &mut Writer, helper: Helper, to: i16, length: i16, base: Register, offset: i16) {
    writer.code.point(R1, Frame, to);
    writer.code.set(R2, i32::from(length));
    writer.code.set(R3, base);
    writer.code.apply(Operation::Add, R3, i32::from(offset));
    writer.code.call(helper);
}
