.macro vector target
    .balign 128
    sub sp, sp, #{FRAME_SIZE}
    stp x0, x1, [sp, #16]
    adr x1, \target
    b handle
.endm

.section .text.vectors, "ax"
.balign 2048
.global vectors
vectors:
    .rept 4
    vector 1f
    vector 2f
    vector 3f
    vector 3f
    .endr
1:  b {synchronous}
2:  b {interrupt}
3:  b {unexpected}

// Calls x1 with the frame: the return address, the saved status, and what a call may overwrite.
handle:
    stp x2, x3, [sp, #32]
    stp x4, x5, [sp, #48]
    stp x6, x7, [sp, #64]
    stp x8, x9, [sp, #80]
    stp x10, x11, [sp, #96]
    stp x12, x13, [sp, #112]
    stp x14, x15, [sp, #128]
    stp x16, x17, [sp, #144]
    stp x18, x30, [sp, #160]
    mrs x2, elr_el1
    mrs x3, spsr_el1
    stp x2, x3, [sp]
    mov x0, sp
    blr x1
    msr daifset, #0b0010            // A handler may have let others nest.
    ldp x2, x3, [sp]
    msr elr_el1, x2
    msr spsr_el1, x3
    ldp x0, x1, [sp, #16]
    ldp x2, x3, [sp, #32]
    ldp x4, x5, [sp, #48]
    ldp x6, x7, [sp, #64]
    ldp x8, x9, [sp, #80]
    ldp x10, x11, [sp, #96]
    ldp x12, x13, [sp, #112]
    ldp x14, x15, [sp, #128]
    ldp x16, x17, [sp, #144]
    ldp x18, x30, [sp, #160]
    add sp, sp, #{FRAME_SIZE}
    eret
