//! What every hook's program is made of: the kernel's fields, and a question to the hypervisor.

use std::mem::offset_of;

use anyhow::{Context, Result};
use bartizan_abi::hooks::{IS_LISTED, PATH_ROOM, Question, UNKNOWN, YES};
use bartizan_abi::measure::{Digest, JUDGE};
use bartizan_agent::excludes::{EXCLUDED, START};
use bartizan_btf::Types;
use bartizan_ebpf::assembler::Register::{Frame, R0, R1, R2, R3, R4};
use bartizan_ebpf::assembler::Size::{U8, U16, U32, U64};
use bartizan_ebpf::assembler::{Assembler, Instruction, Is, Label, Operation, Register, Size};
use nix::libc;

use super::shared::{Counters, Shared};

/// Places on the stack. What lies above [`SCRATCH`] is each program's own.
const QUESTION: i16 = -512;
const ANSWER: i16 = QUESTION + offset_of!(Question, answer) as i16;
const ARGUMENT: i16 = QUESTION + offset_of!(Question, argument) as i16;
pub const DIGEST: i16 = QUESTION + offset_of!(Question, digest) as i16;
pub const PATH: i16 = QUESTION + size_of::<Question>() as i16;
pub const SCRATCH: i16 = PATH + PATH_ROOM as i16;

pub const DIGEST_SIZE: i16 = size_of::<Digest>() as i16;

pub struct Writer<'a> {
    pub code: Assembler,
    pub types: &'a Types<'a>,
    pub shared: &'a Shared,
    /// The kernel goes on.
    pub allow: Label,
    /// The kernel gives up, with `EPERM`.
    pub refuse: Label,
}

impl<'a> Writer<'a> {
    pub fn new(types: &'a Types<'a>, shared: &'a Shared) -> Self {
        let mut code = Assembler::default();
        Self {
            allow: code.label(),
            refuse: code.label(),
            code,
            types,
            shared,
        }
    }

    /// Ends a program that runs on into a refusal.
    pub fn finish(mut self) -> Vec<Instruction> {
        for (label, result) in [(self.refuse, -libc::EPERM), (self.allow, 0)] {
            self.code.place(label);
            self.code.set(R0, result);
            self.code.exit();
        }
        self.code.finish()
    }

    /// The offset of the first of `paths` that this kernel has, with its size in bytes.
    pub fn offset(&self, paths: &[(&'static str, u64)]) -> Result<i16> {
        let mut offsets = paths
            .iter()
            .map(|&(path, size)| self.types.field(path, size));
        let first = offsets.next().expect("there is a path");
        let offset = first.or_else(|error| offsets.find_map(Result::ok).ok_or(error))?;
        i16::try_from(offset).with_context(|| format!("`{}` is out of reach", paths[0].0))
    }

    /// `to = base->field`, where `path` is `structure.field`.
    pub fn field(
        &mut self,
        size: Size,
        to: Register,
        base: Register,
        path: &'static str,
    ) -> Result<()> {
        let bytes = match size {
            U8 => 1,
            U16 => 2,
            U32 => 4,
            U64 => 8,
        };
        let offset = self.offset(&[(path, bytes)])?;
        self.code.load(size, to, base, offset);
        Ok(())
    }

    /// Writes a constant to the stack.
    pub fn put(&mut self, at: i16, value: i32) {
        self.code.set(R0, value);
        self.code.store(U64, Frame, at, R0);
    }

    /// Writes `bytes` to the stack, and zeros up to the next eight.
    fn put_bytes(&mut self, at: i16, bytes: &[u8]) {
        for (chunk, at) in bytes.chunks(8).zip((at..).step_by(8)) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.code.set_wide(R0, u64::from_ne_bytes(word));
            self.code.store(U64, Frame, at, R0);
        }
    }

    /// Gives the question this in place of a path.
    pub fn put_path(&mut self, words: &str) {
        self.put_bytes(PATH, format!("/({words})\0").as_bytes());
    }

    pub fn put_unknown_digest(&mut self) {
        self.put_bytes(DIGEST, &UNKNOWN);
    }

    /// Copies a digest to the stack at `to`. Uses R1.
    pub fn copy_digest(&mut self, to: i16, base: Register, from: i16) {
        for word in (0..DIGEST_SIZE).step_by(8) {
            self.code.load(U64, R1, base, from + word);
            self.code.store(U64, Frame, to + word, R1);
        }
    }

    /// Adds one to the field at this offset in the [`Counters`].
    pub fn count(&mut self, counter: usize) {
        self.code.set_block(R1, self.shared.counters.fd());
        self.code.set(R0, 1);
        self.code.add_atomically(R1, counter as i16, R0);
    }

    pub fn count_hash(&mut self) {
        self.count(offset_of!(Counters, hashed));
    }

    /// Lets the code run if [`DIGEST`] needs no further entry.
    pub fn allow_if_listed(&mut self) {
        self.put(ARGUMENT, IS_LISTED as i32);
        self.ask();
    }

    /// Has [`DIGEST`] listed under [`PATH`], and lets the code run unless the hypervisor objects.
    pub fn list(&mut self) {
        self.put(ARGUMENT, JUDGE as i32);
        if let Some((table, rows)) = &self.shared.excludes {
            let [next, decided, judged] = [(); 3].map(|()| self.code.label());
            let [table_start, state, cursor] = [R2, R3, R4];
            self.code.set_block(table_start, table.fd());
            self.code.set(state, i32::from(START));
            self.code.set(cursor, 0);

            self.code.place(next);
            self.code.point(R1, Frame, PATH);
            self.code.apply(Operation::Add, R1, cursor);
            self.code.load(U8, R0, R1, 0);
            self.code.apply(Operation::And, state, *rows as i32 - 1);
            self.code.apply(Operation::ShiftLeft, state, 8);
            self.code.apply(Operation::Add, state, R0);
            self.code.apply(Operation::ShiftLeft, state, 1);
            self.code.set(R1, table_start);
            self.code.apply(Operation::Add, R1, state);
            self.code.load(U16, state, R1, 0);
            self.code
                .jump_if(state, Is::Below, i32::from(START), decided);
            self.code.apply(Operation::Add, cursor, 1);
            self.code.jump_if(cursor, Is::Below, PATH_ROOM as i32, next);

            self.code.place(decided);
            self.code
                .jump_if(state, Is::Unequal, i32::from(EXCLUDED), judged);
            self.put(ARGUMENT, 0);
            self.code.place(judged);
        }
        self.ask();
    }

    /// Lets the code run if the hypervisor says yes. A store that does not trap leaves no such answer.
    fn ask(&mut self) {
        self.code.set_block(R1, self.shared.trap.fd());
        self.code.load(U64, R0, R1, 0);
        self.code.store(U64, Frame, ANSWER, R0);
        self.code.point(R0, Frame, QUESTION);
        self.code.store(U64, R1, 0, R0);
        self.code.load(U64, R0, Frame, ANSWER);
        self.code.jump_if(R0, Is::Equal, YES as i32, self.allow);
    }
}
