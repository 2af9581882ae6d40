//! Writes eBPF instructions, as RFC 9669 encodes them.
//!
//! Nothing here is trusted to be right: the kernel verifies what it produces.

// The names are the standard's own.
#![expect(missing_docs)]

use zerocopy::{Immutable, IntoBytes};

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// A call takes its arguments in R1 to R5 and destroys them, returns in R0, and keeps R6 to R9.
#[derive(Clone, Copy)]
pub enum Register {
    R0 = 0,
    R1 = 1,
    R2 = 2,
    R3 = 3,
    R4 = 4,
    R5 = 5,
    R6 = 6,
    R7 = 7,
    R8 = 8,
    R9 = 9,
    /// The top of the stack.
    Frame = 10,
}

#[derive(Clone, Copy)]
pub enum Size {
    U8 = 0x10,
    U16 = 0x08,
    U32 = 0x00,
    U64 = 0x18,
}

/// Arithmetic on all 64 bits.
#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    Remainder = 0x90,
    Move = 0xB0,
}

/// An unsigned comparison.
#[derive(Clone, Copy)]
pub enum Is {
    Equal = 0x10,
    Above = 0x20,
    /// They have a set bit in common.
    Overlapping = 0x40,
    Unequal = 0x50,
    Below = 0xA0,
}

/// A function of the kernel, by its number in `linux/bpf.h`.
#[derive(Clone, Copy)]
pub enum Helper {
    MapLookupElem = 1,
    KtimeGetNs = 5,
    SkbStoreBytes = 9,
    GetCurrentPidTgid = 14,
    Redirect = 23,
    SkbLoadBytes = 26,
    ProbeReadKernel = 113,
    ProbeReadKernelStr = 115,
    InodeStorageGet = 145,
    InodeStorageDelete = 146,
    DPath = 147,
    GetCurrentTaskBtf = 158,
    TaskPtRegs = 175,
    ImaFileHash = 193,
    KtimeGetTaiNs = 208,
}

/// An instruction's second operand.
pub enum Operand {
    Register(Register),
    Immediate(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(immediate: i32) -> Self {
        Self::Immediate(immediate)
    }
}

/// A place that jumps lead to.
#[derive(Clone, Copy)]
pub struct Label(usize);

const LOAD_WIDE: u8 = 0x18;
const LOAD: u8 = 0x61;
const STORE: u8 = 0x63;
const ATOMIC: u8 = 0xC3;
const ALU64: u8 = 0x07;
const JUMP: u8 = 0x05;
const JUMP32: u8 = 0x06;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const FROM_REGISTER: u8 = 0x08;
/// In the source field of a wide load: the constant is a map's descriptor.
const BPF_PSEUDO_MAP_FD: u8 = 1;
/// Likewise, and the result is the address of the map's one value.
const BPF_PSEUDO_MAP_VALUE: u8 = 2;
/// In the source field of a call: the constant is a function's ID in the kernel's BTF.
const BPF_PSEUDO_KFUNC_CALL: u8 = 2;

#[derive(Default)]
pub struct Assembler {
    instructions: Vec<Instruction>,
    /// Where each label is, once it has been placed.
    labels: Vec<Option<usize>>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    fn emit(&mut self, opcode: u8, destination: u8, source: u8, offset: i16, immediate: i32) {
        let registers = if cfg!(target_endian = "little") {
            source << 4 | destination
        } else {
            destination << 4 | source
        };
        self.instructions.push(Instruction {
            opcode,
            registers,
            offset,
            immediate,
        });
    }

    fn binary(&mut self, opcode: u8, left: Register, right: Operand) {
        match right {
            Operand::Register(right) => {
                self.emit(opcode | FROM_REGISTER, left as u8, right as u8, 0, 0)
            }
            Operand::Immediate(right) => self.emit(opcode, left as u8, 0, 0, right),
        }
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Puts `label` at the next instruction.
    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = Some(self.instructions.len());
    }

    pub fn apply(&mut self, operation: Operation, to: Register, operand: impl Into<Operand>) {
        self.binary(ALU64 | operation as u8, to, operand.into());
    }

    pub fn set(&mut self, to: Register, value: impl Into<Operand>) {
        self.apply(Operation::Move, to, value);
    }

    /// `to = base + offset`.
    pub fn point(&mut self, to: Register, base: Register, offset: i16) {
        self.set(to, base);
        self.apply(Operation::Add, to, i32::from(offset));
    }

    /// `to = constant`, which takes two instructions.
    pub fn set_wide(&mut self, to: Register, constant: u64) {
        self.emit(LOAD_WIDE, to as u8, 0, 0, constant as i32);
        self.emit(0, 0, 0, 0, (constant >> 32) as i32);
    }

    /// Has `to` name the map with this descriptor.
    pub fn set_map(&mut self, to: Register, fd: i32) {
        self.emit(LOAD_WIDE, to as u8, BPF_PSEUDO_MAP_FD, 0, fd);
        self.emit(0, 0, 0, 0, 0);
    }

    /// Has `to` point at the contents of the [`Block`](crate::Block) with this descriptor.
    pub fn set_block(&mut self, to: Register, fd: i32) {
        self.emit(LOAD_WIDE, to as u8, BPF_PSEUDO_MAP_VALUE, 0, fd);
        self.emit(0, 0, 0, 0, 0);
    }

    /// `to = *(base + offset)`.
    pub fn load(&mut self, size: Size, to: Register, base: Register, offset: i16) {
        self.emit(LOAD | size as u8, to as u8, base as u8, offset, 0);
    }

    /// `*(base + offset) = from`.
    pub fn store(&mut self, size: Size, base: Register, offset: i16, from: Register) {
        self.emit(STORE | size as u8, base as u8, from as u8, offset, 0);
    }

    /// `*(base + offset) += from`, on 64 bits and in one step.
    pub fn add_atomically(&mut self, base: Register, offset: i16, from: Register) {
        let add = Operation::Add as i32;
        self.emit(
            ATOMIC | Size::U64 as u8,
            base as u8,
            from as u8,
            offset,
            add,
        );
    }

    pub fn call(&mut self, helper: Helper) {
        self.emit(CALL, 0, 0, 0, helper as i32);
    }

    /// Calls the kfunc with this ID in the kernel's BTF.
    pub fn call_kernel(&mut self, function: u32) {
        self.emit(CALL, 0, BPF_PSEUDO_KFUNC_CALL, 0, function.cast_signed());
    }

    pub fn jump(&mut self, to: Label) {
        self.jumps.push((self.instructions.len(), to));
        self.emit(JUMP, 0, 0, 0, 0);
    }

    /// Compares all 64 bits.
    pub fn jump_if(&mut self, left: Register, is: Is, right: impl Into<Operand>, to: Label) {
        self.jumps.push((self.instructions.len(), to));
        self.binary(JUMP | is as u8, left, right.into());
    }

    /// Compares the low 32 bits.
    pub fn jump_if_word(&mut self, left: Register, is: Is, right: u32, to: Label) {
        self.jumps.push((self.instructions.len(), to));
        self.binary(JUMP32 | is as u8, left, right.cast_signed().into());
    }

    /// Returns what is in R0.
    pub fn exit(&mut self) {
        self.emit(EXIT, 0, 0, 0, 0);
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        for (from, Label(label)) in self.jumps {
            let to = self.labels[label].expect("a label that is jumped to is placed");
            self.instructions[from].offset = (to as isize - from as isize - 1) as i16;
        }
        self.instructions
    }
}
