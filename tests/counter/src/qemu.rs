//! What the plugin uses of QEMU's interface, and of the GLib that QEMU has loaded.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// A translation block.
pub type Block = c_void;
pub type Instruction = c_void;

/// `QEMU_PLUGIN_CB_NO_REGS`.
pub const NO_REGISTERS: c_int = 0;
/// `QEMU_PLUGIN_CB_R_REGS`.
pub const READS_REGISTERS: c_int = 1;

/// The start of a `qemu_plugin_reg_descriptor`.
#[repr(C)]
pub struct Register {
    pub handle: usize,
    pub name: *const c_char,
}

/// A `GArray` or a `GByteArray`.
#[repr(C)]
pub struct Array {
    pub data: *mut u8,
    pub length: c_uint,
}

unsafe extern "C" {
    pub safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: u64,
        callback: unsafe extern "C" fn(u64, *mut Block),
    );
    pub fn qemu_plugin_tb_n_insns(block: *const Block) -> usize;
    pub fn qemu_plugin_tb_get_insn(block: *const Block, index: usize) -> *mut Instruction;
    pub fn qemu_plugin_insn_vaddr(instruction: *const Instruction) -> u64;
    pub fn qemu_plugin_insn_data(
        instruction: *const Instruction,
        to: *mut u8,
        size: usize,
    ) -> usize;
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: *mut Instruction,
        callback: extern "C" fn(c_uint, usize),
        flags: c_int,
        argument: usize,
    );
    pub fn qemu_plugin_get_registers() -> *mut Array;
    pub fn qemu_plugin_read_register(handle: usize, value: *mut Array) -> c_int;
    pub fn qemu_plugin_outs(text: *const c_char);

    pub fn g_array_get_element_size(array: *mut Array) -> c_uint;
    pub fn g_array_unref(array: *mut Array);
    pub safe fn g_byte_array_new() -> *mut Array;
    pub fn g_byte_array_set_size(array: *mut Array, length: c_uint) -> *mut Array;
}
