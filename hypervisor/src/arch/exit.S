// Entering a guest, and EL2's exception vectors.
//
// While a guest runs, sp points at run_guest's frame. An interrupt or a call first gets a quick
// handler, around which only the registers that a function may overwrite are saved.
// Whatever that declines, and every other exit, returns from run_guest.

.equ HOST,      0                       // x19, x29 and x30; the caller gives up the others
.equ SCRATCH,   32                      // x0 to x18 and x30
.equ REGISTERS, 192                     // the guest's Registers, then its ListRegisters
.equ LISTS,     200
.equ FRAME,     208

// Stores or loads x2 to x17.
.macro low_registers op, base, offset=0
    \op     x2, x3, [\base, #\offset + 2 * 8]
    \op     x4, x5, [\base, #\offset + 4 * 8]
    \op     x6, x7, [\base, #\offset + 6 * 8]
    \op     x8, x9, [\base, #\offset + 8 * 8]
    \op     x10, x11, [\base, #\offset + 10 * 8]
    \op     x12, x13, [\base, #\offset + 12 * 8]
    \op     x14, x15, [\base, #\offset + 14 * 8]
    \op     x16, x17, [\base, #\offset + 16 * 8]
.endm

// Stores or loads x19 to x30.
.macro high_registers op, base, offset
    \op     x19, x20, [\base, #\offset]
    \op     x21, x22, [\base, #\offset + 16]
    \op     x23, x24, [\base, #\offset + 32]
    \op     x25, x26, [\base, #\offset + 48]
    \op     x27, x28, [\base, #\offset + 64]
    \op     x29, x30, [\base, #\offset + 80]
.endm

// Stores or loads the scratch registers but x0 and x1.
.macro scratch op
    low_registers \op, sp, SCRATCH
    \op     x18, x30, [sp, #SCRATCH + 18 * 8]
.endm

// Stores x0 to x30.
.macro all_registers base
    stp     x0, x1, [\base]
    low_registers stp, \base
    str     x18, [\base, #18 * 8]
    high_registers stp, \base, 19 * 8
.endm

// A core may speculate straight past an ERET, with the guest's registers and EL2's rights. The two
// barriers stop that, and never execute.
.macro enter_guest
    eret
    dsb     nsh
    isb
.endm

.macro vector target
.balign 0x80
    b       \target
.endm

.section .text.vectors, "ax"
.balign 0x800
.globl vectors
vectors:
    .rept   7                           // from EL2 itself
    vector  el2_exception
    .endr

.balign 0x80                            // SError, unmasked only in take_system_error
    msr     daifset, #4
    mrs     x0, esr_el2
    ret

.balign 0x80                            // synchronous, from a guest
synchronous:
    stp     x0, x1, [sp, #SCRATCH]
    mrs     x0, esr_el2
    tbnz    w0, #31, trap               // aborts, among others
    mov     w1, #{HVC_0}
    cmp     w0, w1
    b.ne    not_hvc
call:
    scratch stp
    add     x0, sp, #SCRATCH
    bl      bartizan_quick_call
    scratch ldp
    tbz     w0, #0, declined_call
    ldp     x0, x1, [sp, #SCRATCH]
    enter_guest

.balign 0x80                            // IRQ, from a guest
interrupt:
    stp     x0, x1, [sp, #SCRATCH]
    ldp     x1, x0, [sp, #REGISTERS]    // and LISTS
    low_registers stp, x1               // where `trap` would put them
    stp     x18, x30, [sp, #SCRATCH + 18 * 8]
    bl      bartizan_quick_interrupt
    ldr     x1, [sp, #REGISTERS]
    ldp     x18, x30, [sp, #SCRATCH + 18 * 8]
    tbz     w0, #31, declined_interrupt
    low_registers ldp, x1
    ldp     x0, x1, [sp, #SCRATCH]
    enter_guest

    vector  el2_exception               // FIQ, which nothing is configured to raise
    vector  system_error

    vector  synchronous                 // the same four, from a guest in AArch32
    vector  interrupt
    vector  el2_exception
    vector  system_error

// Moves to the low end of the stack, which spares the frames above and has room even after an
// overflow, and puts the Snapshot there. No guest will run again, so its registers serve as scratch.
el2_exception:
    msr     tpidr_el0, x9
    msr     tpidr_el1, x10
    msr     tpidrro_el0, x30
    mov     x9, sp
    msr     sp_el0, x9
    bl      reset_stack
    sub     sp, sp, #{SPARED}
    sub     sp, sp, #32 * 8
    mrs     x9, tpidr_el0
    mrs     x10, tpidr_el1
    mrs     x30, tpidrro_el0
    all_registers sp
    mrs     x0, sp_el0
    str     x0, [sp, #31 * 8]
    mov     x0, sp
    b       {EL2_EXCEPTION}

// Fills the Snapshot at x0.
.globl take_snapshot
take_snapshot:
    all_registers x0
    mov     x1, sp
    str     x1, [x0, #31 * 8]
    ret

system_error:
    stp     x0, x1, [sp, #SCRATCH]
    mrs     x0, esr_el2
    b       trap
declined_interrupt:
    orr     x0, x0, #{INTERRUPT}
    b       save_the_rest
not_hvc:
    mov     w1, #{SMC_0}
    cmp     w0, w1
    b.ne    trap
    mrs     x0, elr_el2                 // from here on it is an HVC, which returns to the next instruction
    mrs     x1, spsr_el2
    add     x0, x0, #4
    bic     x1, x1, #{PSTATE_SS}
    msr     elr_el2, x0
    msr     spsr_el2, x1
    b       call
declined_call:
    mov     w0, #{HVC_0}

// Returns x0 from run_guest. The guest's x0 and x1 are in the frame.
trap:
    ldr     x1, [sp, #REGISTERS]
    low_registers stp, x1
save_the_rest:
    high_registers stp, x1, 19 * 8
    ldp     x2, x3, [sp, #SCRATCH]
    stp     x2, x3, [x1]
    str     x18, [x1, #18 * 8]
    mrs     x2, elr_el2
    mrs     x3, spsr_el2
    stp     x2, x3, [x1, #{PC}]
    ldr     x30, [sp, #HOST + 16]
    ldp     x19, x29, [sp], #FRAME
    // The guest's writes to GICV have to land before EL2 reads GICH, and its table walks to end before
    // EL2 changes VTTBR_EL2. The quick paths need neither: at worst a list register seems to be in use.
    dsb     sy
    ret

// Returns its syndrome, or zero. If there is one, its vector returns to the caller.
.globl take_system_error
take_system_error:
    dsb     sy                          // all accesses have had their answers
    msr     daifclr, #4
    isb                                 // and one that is pending is taken by here
    msr     daifset, #4
    mov     w0, #0
    ret

// x0 is the guest's Registers and x1 its ListRegisters. Unlike a function, it overwrites x20 to x28.
.globl run_guest
run_guest:
    stp     x19, x29, [sp, #-FRAME]!    // HOST
    str     x30, [sp, #HOST + 16]
    stp     x0, x1, [sp, #REGISTERS]
    ldp     x2, x3, [x0, #{PC}]
    msr     elr_el2, x2
    msr     spsr_el2, x3
    low_registers ldp, x0
    high_registers ldp, x0, 19 * 8
    ldr     x18, [x0, #18 * 8]
    ldp     x0, x1, [x0]
    enter_guest
.text
