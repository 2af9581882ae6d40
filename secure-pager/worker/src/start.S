// The worker's vectors, which only tell the hypervisor what happened, and its entry point.

.globl PROGRAM, ENTRY_POINT
.set PROGRAM, {PROGRAM}
.set ENTRY_POINT, {ENTRY}

.macro vector call
    hvc     #\call
    .balign 0x80
.endm

.section .text.start, "ax"
.balign 0x800
.rept 4
    vector  {FAILED}                    // synchronous
    vector  {INTERRUPTED}               // IRQ
    vector  {INTERRUPTED}               // FIQ
    vector  {FAILED}                    // SError
.endr

.globl entry
entry:
    mov     x9, #{STACK_TOP} & 0xFFFF
    movk    x9, #{STACK_TOP} >> 16, lsl #16
    mov     sp, x9
    b       {main}
.text
