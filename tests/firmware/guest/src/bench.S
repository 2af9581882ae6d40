// Each routine returns the counts between two readings of the counter. Everything that the
// operation needs, but for the routine's arguments, lies between the readings. An `isb` before a reading keeps
// the core from taking it early.

.section .text.bench, "ax"

.global time_psci_version
time_psci_version:
    isb
    mrs x9, cntvct_el0
    mov w0, #{PSCI_VERSION}
    hvc #0
    isb
    mrs x0, cntvct_el0
    sub x0, x0, x9
    ret

// x0: the function. x1: its argument.
.global time_call
time_call:
    mov x2, #0
    str x19, [sp, #-16]!            // which every hypervisor has to keep
    isb
    mrs x19, cntvct_el0
    hvc #0
    isb
    mrs x0, cntvct_el0
    sub x0, x0, x19
    ldr x19, [sp], #16
    ret

// x0: an address. w1: what to store there.
.macro time_store name, store
.global \name
\name:
    isb
    mrs x9, cntvct_el0
    \store w1, [x0]
    isb
    mrs x0, cntvct_el0
    sub x0, x0, x9
    ret
.endm

time_store time_word_store, str
time_store time_byte_store, strb

// x0: the distributor.
.global time_distributor_read
time_distributor_read:
    isb
    mrs x9, cntvct_el0
    mov x1, #{ISENABLER}
    add x1, x0, x1
    ldr w1, [x1]
    isb
    mrs x0, cntvct_el0
    sub x0, x0, x9
    ret

// The rest end in the vector below, which returns to their caller with interrupts masked.
.macro take_interrupts_here
    mrs x10, vbar_el1
    adr x11, stopwatch_vectors
    msr vbar_el1, x11
    isb
    msr daifclr, #0b0010
.endm

// x0: how far ahead to set the timer. The first reading is the count at which it is due.
.global time_timer
time_timer:
    take_interrupts_here
    mrs x9, cntvct_el0
    add x9, x9, x0
    msr cntv_cval_el0, x9
    mov x1, #1                      // ENABLE
    msr cntv_ctl_el0, x1
    b .

// x0: a device's register. w1: the value that makes it interrupt.
.global time_device
time_device:
    take_interrupts_here
    mrs x9, cntvct_el0
    str w1, [x0]
    isb
    b .

// x0: the distributor. x1: the INTID.
.global time_sgi_v2
time_sgi_v2:
    take_interrupts_here
    mrs x9, cntvct_el0
    mov x2, #{SGIR}
    add x2, x0, x2
    mov w3, #{SGIR_TO_SELF}
    orr w3, w3, w1
    str w3, [x2]
    isb
    b .

// x0: the INTID.
.global time_sgi_v3
time_sgi_v3:
    take_interrupts_here
    mrs x9, cntvct_el0
    lsl x1, x0, #24                 // INTID
    orr x1, x1, #1                  // TargetList: core 0
    msr icc_sgi1r_el1, x1
    isb
    b .

// Returns the count at which an interrupt woke the core.
.global time_of_waking
time_of_waking:
    mov x9, #0
    take_interrupts_here
1:  wfi
    b 1b

.balign 2048
stopwatch_vectors:
    .skip 0x280                     // to the vector for an IRQ from EL1
    mrs x0, cntvct_el0
    sub x0, x0, x9
    msr vbar_el1, x10
    isb
    ret
