// The image's header, and each core's way from the firmware to Rust.

.section .header, "ax"
.globl _start
_start:                                 // bartizan_abi::image::Header
    b       first_core
    .long   0
    .quad   0x200000                    // text_offset
    .quad   FOOTPRINT                   // size, until pack knows better
    .quad   2                           // little-endian, 4 KiB pages, near the start of RAM
    .quad   0, 0, 0
    .ascii  "ARM\x64"
    .long   0
    .ascii  "BARTIZAN"
    .long   {VERSION}
    .long   bartizan_gic_version
    .quad   _start
    .quad   FOOTPRINT

// Points sp at the top of this core's stack. Overwrites x9 and x10.
.globl reset_stack
reset_stack:
    mrs     x9, mpidr_el1
    and     x9, x9, #{MAX_CORES} - 1
    add     x9, x9, #1
    adrp    x10, STACKS
    add     x10, x10, x9, lsl #{STACK_SHIFT}
    mov     sp, x10
    ret

// Gives EL2 its vectors and a known state, with the MMU off.
enter_el2:
    msr     hcr_el2, xzr
    ldr     x9, ={SCTLR_OFF}
    msr     sctlr_el2, x9
    adrp    x9, vectors
    add     x9, x9, :lo12:vectors
    msr     vbar_el2, x9
    isb                                 // from here on an exception finds the vectors
    ret

// x0 holds the device tree. A wrong address or exception level is left for Rust to report.
first_core:
    msr     daifset, #0xF
    msr     spsel, #1
    mrs     x9, currentel
    cmp     x9, #2 << 2
    b.ne    1f
    bl      enter_el2
1:  bl      reset_stack
    b       bartizan_first_core

// The stack is not touched until the caches are on.
.globl other_core
other_core:
    msr     daifset, #0xF
    msr     spsel, #1
    bl      enter_el2
    bl      enable_mmu
    bl      reset_stack
    b       bartizan_other_core

.globl enable_mmu
enable_mmu:
    ldr     x9, ={MAIR}
    msr     mair_el2, x9
    ldr     x9, ={TCR}
    msr     tcr_el2, x9
    adrp    x9, {TABLES}
    msr     ttbr0_el2, x9
    isb                                 // no walk after the TLBI uses the old registers
    tlbi    alle2                       // the firmware may have left translations and instructions
    ic      iallu
    dsb     sy                          // they are gone, and the tables written, before the MMU is on
    isb
    ldr     x9, ={SCTLR_ON}
    msr     sctlr_el2, x9
    isb                                 // the caller runs with the MMU on
    ret

// Fills the IdRegisters at x0.
.globl read_id_registers
read_id_registers:
    .irp    crm, 1, 2, 3, 4, 5, 6, 7
    .irp    op2, 0, 1, 2, 3, 4, 5, 6, 7
    mrs     x9, s3_0_c0_c\crm\()_\op2
    str     x9, [x0], #8
    .endr
    .endr
    ret
.ltorg

// The linker script makes room for each core's.
.globl STACK_SIZE
.set STACK_SIZE, 1 << {STACK_SHIFT}
.text
