// An entry point for CPU_ON that needs no stack and leaves the MMU off. It fills in the Arrival,
// waits until the Arrival releases it, and turns the core off.
.section .text.arrive, "ax"
.global arrive
arrive:
    adrp x9, {ARRIVAL}
    add x9, x9, :lo12:{ARRIVAL}
    mrs x1, mpidr_el1
    stp x0, x1, [x9, #8]
    mrs x0, currentel
    mrs x1, daif
    stp x0, x1, [x9, #24]
    mrs x0, sctlr_el1
    str x0, [x9, #40]
    ldr x0, [x9]
    add x0, x0, #1
    dsb sy                          // The fields land before the count that announces them.
    str x0, [x9]
1:  ldr x0, [x9, #48]
    cbz x0, 1b
    ldr w0, ={CPU_OFF}
    hvc #0
    udf #0
.ltorg
