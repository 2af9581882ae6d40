.arch_extension fp
.arch_extension simd

// Applies `pair` to x2 to x29 and `quad` to the vector registers, at their places in the File at x0.
.macro bulk pair, quad
    add x1, x0, #{VECTORS}
    \quad {{v0.2d-v3.2d}}, [x1], #64
    \quad {{v4.2d-v7.2d}}, [x1], #64
    \quad {{v8.2d-v11.2d}}, [x1], #64
    \quad {{v12.2d-v15.2d}}, [x1], #64
    \quad {{v16.2d-v19.2d}}, [x1], #64
    \quad {{v20.2d-v23.2d}}, [x1], #64
    \quad {{v24.2d-v27.2d}}, [x1], #64
    \quad {{v28.2d-v31.2d}}, [x1], #64
    .irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29
    \pair x\n, [x0, #8 * \n]
    .endr
.endm

.macro callee_saved operation
    .irp n, 19,20,21,22,23,24,25,26,27,28,29,30
    \operation x\n, [sp, #8 * (\n - 17)]
    .endr
.endm

.section .text.registers, "ax"

// x0: a File, which is loaded into the registers and then stored back. x1: what to run in between.
.global run_with_registers
run_with_registers:
    sub sp, sp, #128
    callee_saved str
    str x0, [sp]
    mov x30, x1
    add x1, x0, #{SYSTEM}
    .irp register, nzcv, fpcr, fpsr, tpidr_el0, sp_el0, par_el1
    ldr x2, [x1], #8
    msr \register, x2
    .endr
    bulk ldr, ld1
    ldp x0, x1, [x0]
    blr x30
    ldr x30, [sp]
    stp x0, x1, [x30]
    mov x0, x30
    b 1f

// x0: a File to store the registers in.
.global store_registers
store_registers:
    sub sp, sp, #128
    callee_saved str
1:  bulk str, st1
    add x1, x0, #{SYSTEM}
    .irp register, nzcv, fpcr, fpsr, tpidr_el0, sp_el0, par_el1
    mrs x2, \register
    str x2, [x1], #8
    .endr
    callee_saved ldr
    add sp, sp, #128
    ret

// The ways to leave the guest. Each changes no register but the one that it names.
.macro exit name, instruction
.global \name
\name:
    \instruction
    ret
.endm

exit do_nothing, nop
exit do_hvc, "hvc #0"
exit do_smc, "smc #0"
exit do_load, "ldr w1, [x0]"
exit do_load_to_zero, "ldr wzr, [x0]"
exit do_load_to_x29, "ldr w29, [x0]"
exit do_store, "str w1, [x0]"
exit do_store_zero, "str wzr, [x0]"
exit do_sgi1r, "msr icc_sgi1r_el1, x1"
exit do_read_actlr, "mrs x1, actlr_el1"
exit do_read_id, "mrs x1, id_aa64dfr0_el1"
exit do_read_mdscr, "mrs x1, mdscr_el1"
exit do_set_way, "dc cisw, xzr"

// Makes the virtual timer due, and waits for any interrupt.
.global do_timer
do_timer:
    mov x1, #1
    msr cntv_cval_el0, xzr
    msr cntv_ctl_el0, x1
    b 2f

// Sets the flag at x0, and waits for any interrupt.
.global do_signal_and_sleep
do_signal_and_sleep:
    mov x1, #1
    str x1, [x0]
2:  wfi
    mrs x1, isr_el1
    cbz x1, 2b
    ret

// Takes interrupts until the counter at x0 is zero.
.global do_interrupts
do_interrupts:
    msr daifclr, #0b0010
3:  ldr x1, [x0]
    cbnz x1, 3b
    msr daifset, #0b0010
    ret
