// The vectors, and the switch to and from the payload.

.macro vector target, cause=0
    .balign 0x80
    stp x0, x1, [sp, #-16]!
    mov x0, #\cause
    b \target
.endm

.macro fatal
    .balign 0x80
    b runtime_exception
.endm

.section .text.vectors, "ax"
.balign 0x800
.global runtime_vectors
runtime_vectors:
    .rept 8
    fatal
    .endr
    vector leave_payload, {synchronous}
    vector leave_payload, {interrupt}
    vector leave_payload, {other}
    vector leave_payload, {other}
    .rept 4
    fatal
    .endr

// fn enter_payload(registers: &mut Registers) -> Cause
//
// Leaves the runtime's callee-saved registers and `registers` on its stack, and loads every
// register that the payload can see, so that none carries a secret down.
.global enter_payload
enter_payload:
    stp x0, xzr, [sp, #-112]!
    stp x19, x20, [sp, #16]
    stp x21, x22, [sp, #32]
    stp x23, x24, [sp, #48]
    stp x25, x26, [sp, #64]
    stp x27, x28, [sp, #80]
    stp x29, x30, [sp, #96]
    ldr x1, [x0, #{sp}]
    msr sp_el0, x1
    ldr x1, [x0, #{pc}]
    msr elr_el1, x1
    ldr x1, [x0, #{state}]
    msr spsr_el1, x1
    .irp n, 30,29,28,27,26,25,24,23,22,21,20,19,18,17,16,15,14,13,12,11,10,9,8,7,6,5,4,3,2,1,0
    ldr x\n, [x0, #8 * \n]
    .endr
    eret
    // Stop straight-line speculation past the return.
    dsb nsh
    isb

// x0 holds the cause, and the payload's x0 and x1 are on the stack.
leave_payload:
    ldr x1, [sp, #16]
    .irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
    str x\n, [x1, #8 * \n]
    .endr
    ldp x2, x3, [sp], #16
    stp x2, x3, [x1]
    mrs x2, sp_el0
    str x2, [x1, #{sp}]
    mrs x2, elr_el1
    str x2, [x1, #{pc}]
    mrs x2, spsr_el1
    str x2, [x1, #{state}]
    ldp x19, x20, [sp, #16]
    ldp x21, x22, [sp, #32]
    ldp x23, x24, [sp, #48]
    ldp x25, x26, [sp, #64]
    ldp x27, x28, [sp, #80]
    ldp x29, x30, [sp, #96]
    add sp, sp, #112
    ret
