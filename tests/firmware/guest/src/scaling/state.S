.section .text.hold, "ax"

// Counts in x2, and shows that at x0, until the word at x1 is set. Changes only x2 and x3.
.global do_hold
do_hold:
    add x2, x2, #1
    str x2, [x0]
    ldr x3, [x1]
    cbz x3, do_hold
    ret

// An entry point for CPU_ON. Stores at x0 every bit that is set in another general register.
.global sum_registers
sum_registers:
    .irp n, 2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30
    orr x1, x1, x\n
    .endr
    mov x2, sp
    orr x1, x1, x2
    str x1, [x0]
    ldr w0, ={CPU_OFF}
    hvc #0
.ltorg
