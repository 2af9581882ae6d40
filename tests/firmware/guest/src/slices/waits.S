// Spends about 200 instructions, and lets each other core do the same. Changes only x1.
.macro turn
    mov x1, #100
9:  sub x1, x1, #1
    cbnz x1, 9b
    yield
.endm

.section .text.slices, "ax"

.global take_turn
take_turn:
    turn
    ret

// Takes turns until the counter reaches x0. Changes only x1.
.global do_wait_until
do_wait_until:
    turn
    mrs x1, cntvct_el0
    sub x1, x1, x0
    tbnz x1, #63, do_wait_until
    ret

// Takes turns until the counter reaches x0 or the core takes an exit, and returns its last reading
// before that. The return from an exit clears the exclusive monitor, as nothing else does in QEMU.
.global undisturbed_until
undisturbed_until:
    sub sp, sp, #16
    mrs x2, cntvct_el0
1:  ldxr x3, [sp]
    turn
    mrs x1, cntvct_el0
    stxr w4, x3, [sp]
    cbnz w4, 2f
    mov x2, x1
    cmp x2, x0
    b.lo 1b
2:  mov x0, x2
    add sp, sp, #16
    ret
