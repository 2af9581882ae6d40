//! What the plugin uses of QEMU's interface, and of the GLib that QEMU has loaded.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

/// A translation block.
pub type Block = c_void;
pub type Instruction = c_void;

/// `QEMU_PLUGIN_CB_R_REGS`.
pub const READS_REGISTERS: c_int = 1;
/// `QEMU_PLUGIN_MEM_RW`.
pub const READS_AND_WRITES: c_int = 3;

/// The start of a `qemu_plugin_reg_descriptor`.
#[repr(C)]
struct Descriptor {
    handle: usize,
    name: *const c_char,
}

/// A `GArray` or a `GByteArray`.
#[repr(C)]
struct Array {
    data: *mut u8,
    length: c_uint,
}

unsafe extern "C" {
    pub safe fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: u64,
        callback: unsafe extern "C" fn(u64, *mut Block),
    );
    pub safe fn qemu_plugin_register_atexit_cb(
        id: u64,
        callback: extern "C" fn(u64, usize),
        argument: usize,
    );
    pub fn qemu_plugin_tb_vaddr(block: *const Block) -> u64;
    pub fn qemu_plugin_tb_n_insns(block: *const Block) -> usize;
    pub fn qemu_plugin_tb_get_insn(block: *const Block, index: usize) -> *mut Instruction;
    pub fn qemu_plugin_insn_haddr(instruction: *const Instruction) -> *const u8;
    pub fn qemu_plugin_insn_data(
        instruction: *const Instruction,
        to: *mut u8,
        size: usize,
    ) -> usize;
    pub fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: *mut Block,
        callback: unsafe extern "C" fn(c_uint, &'static [u64; 2]),
        flags: c_int,
        argument: &'static [u64; 2],
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: *mut Instruction,
        callback: extern "C" fn(c_uint, usize),
        flags: c_int,
        argument: usize,
    );
    pub fn qemu_plugin_register_vcpu_mem_cb(
        instruction: *mut Instruction,
        callback: unsafe extern "C" fn(c_uint, u32, u64, usize),
        flags: c_int,
        directions: c_int,
        argument: usize,
    );
    pub safe fn qemu_plugin_mem_is_store(access: u32) -> bool;
    pub fn qemu_plugin_get_hwaddr(access: u32, address: u64) -> *const c_void;
    pub fn qemu_plugin_hwaddr_phys_addr(handle: *const c_void) -> u64;
    fn qemu_plugin_get_registers() -> *mut Array;
    fn qemu_plugin_read_register(handle: usize, value: *mut Array) -> c_int;

    fn g_array_get_element_size(array: *mut Array) -> c_uint;
    fn g_array_unref(array: *mut Array);
    safe fn g_byte_array_new() -> *mut Array;
}

/// QEMU's handle for the register that has one of `names`. It is the same on every core.
///
/// # Safety
///
/// The caller is a callback on a core's thread.
pub unsafe fn find_register(names: &[&CStr]) -> usize {
    // SAFETY: each element of the list starts as a `Descriptor` does, and QEMU keeps their names for ever.
    unsafe {
        let list = qemu_plugin_get_registers();
        let stride = g_array_get_element_size(list) as usize;
        let element = |index| (*list).data.add(index * stride).cast::<Descriptor>().read();
        let mut registers = (0..(*list).length as usize).map(element);
        let found = registers.find(|register| names.contains(&CStr::from_ptr(register.name)));
        g_array_unref(list);
        found
            .unwrap_or_else(|| panic!("QEMU has no {names:?}"))
            .handle
    }
}

/// # Safety
///
/// As for [`find_register`], which gave `handle`, and the callback may read registers.
pub unsafe fn read_register(handle: usize) -> u64 {
    thread_local!(static VALUE: *mut Array = g_byte_array_new());
    let value = VALUE.with(|value| *value);
    // SAFETY: the array is this thread's own. QEMU appends to it, and only what it has is read.
    unsafe {
        (*value).length = 0;
        let length = qemu_plugin_read_register(handle, value);
        assert!(length > 0, "QEMU does not give a register's value");
        let bytes = std::slice::from_raw_parts((*value).data, (*value).length as usize);
        bytes
            .iter()
            .rev()
            .fold(0, |all, &byte| all << 8 | u64::from(byte))
    }
}
