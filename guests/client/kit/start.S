// Starts a C program: a stack, vectors, floating point and a one-to-one map. The hypervisor has
// zeroed all RAM, and so .bss.

#include "bartizan_domain.h"

#ifndef BARTIZAN_STACK_SIZE
#define BARTIZAN_STACK_SIZE 0x4000
#endif

#define DEVICE_BLOCK 0x0060000000000401 // never executed, accessed, attribute 0
#define MEMORY_BLOCK 0x705              // accessed, inner-shareable, attribute 1
#define MAIR 0xFF04                     // attribute 0 is Device-nGnRE, and 1 is write-back
#define TCR 0x18080351C                 // 36-bit addresses, 4 KiB pages, cached walks, no TTBR1
#define SCTLR 0x30D01805                // the MMU and both caches on
#define CPACR_FPEN (3 << 20)

// Code that no function calls, where a debugger's backtrace ends.
.cfi_sections .debug_frame
.macro outermost name
\name:
    .cfi_startproc
    .cfi_undefined x30
.endm

.section .start, "ax"
.global _start
outermost _start
    ldr x0, =stack_end
    mov sp, x0
    ldr x0, =vectors
    msr vbar_el1, x0
    mov x0, #CPACR_FPEN
    msr cpacr_el1, x0
    ldr x0, =MAIR
    msr mair_el1, x0
    ldr x0, =TCR
    msr tcr_el1, x0
    ldr x0, =table
    msr ttbr0_el1, x0
    isb
    tlbi vmalle1
    dsb nsh
    isb
    ldr x0, =SCTLR
    msr sctlr_el1, x0
    isb
    mov x29, #0
    bl bartizan_start
    .cfi_endproc
.ltorg

// Stores or loads all that a C function may change. A callee keeps only the low half of q8 to q15.
.macro frame pair
    \pair x0, x1, [sp, #16 * 0]
    \pair x2, x3, [sp, #16 * 1]
    \pair x4, x5, [sp, #16 * 2]
    \pair x6, x7, [sp, #16 * 3]
    \pair x8, x9, [sp, #16 * 4]
    \pair x10, x11, [sp, #16 * 5]
    \pair x12, x13, [sp, #16 * 6]
    \pair x14, x15, [sp, #16 * 7]
    \pair x16, x17, [sp, #16 * 8]
    \pair x18, x30, [sp, #16 * 9]
.endm
.macro vector_frame four
    add x0, sp, #16 * 11
    \four {v0.2d-v3.2d}, [x0], #64
    \four {v4.2d-v7.2d}, [x0], #64
    \four {v8.2d-v11.2d}, [x0], #64
    \four {v12.2d-v15.2d}, [x0], #64
    \four {v16.2d-v19.2d}, [x0], #64
    \four {v20.2d-v23.2d}, [x0], #64
    \four {v24.2d-v27.2d}, [x0], #64
    \four {v28.2d-v31.2d}, [x0], #64
.endm
#define FPSR_SLOT (16 * 10)
#define FRAME_SIZE (16 * 11 + 16 * 32)

.text
outermost interrupt
    sub sp, sp, #FRAME_SIZE
    frame stp
    vector_frame st1
    mrs x0, fpsr
    str x0, [sp, #FPSR_SLOT]
    bl bartizan_take_interrupt
    ldr x0, [sp, #FPSR_SLOT]
    msr fpsr, x0
    vector_frame ld1
    frame ldp
    add sp, sp, #FRAME_SIZE
    eret
    .cfi_endproc

// The stack may be what went wrong.
outermost exception
    ldr x0, =stack_end
    mov sp, x0
    bl bartizan_take_exception
    .cfi_endproc

// The sixth is an IRQ at EL1.
.balign 2048
vectors:
.irp handler, exception, exception, exception, exception, exception, interrupt
    .balign 128
    b \handler
.endr
.rept 10
    .balign 128
    b exception
.endr

// A channel has to be write-back, like RAM. A device that shares a GiB with either is still Device
// memory, since the hypervisor's stage 2 says so.
.section .rodata
.balign 512
table:
.set gib, 0
.rept 64
    .if (BARTIZAN_MEMORY_GIBS >> gib) & 1
        .quad (gib << 30) + MEMORY_BLOCK
    .else
        .quad (gib << 30) + DEVICE_BLOCK
    .endif
    .set gib, gib + 1
.endr

.section .stack, "aw", %nobits
.balign 16
    .skip BARTIZAN_STACK_SIZE
stack_end:

.section .note.GNU-stack, "", %progbits
