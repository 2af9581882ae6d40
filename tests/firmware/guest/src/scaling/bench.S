.section .text.scaling, "ax"

// Sleeps, and adds one to the word at x0 each time that it is woken or resumed.
.global count_wakings
count_wakings:
    ldr x1, [x0]
    add x1, x1, #1
    str x1, [x0]
    wfi
    b count_wakings

// An entry point for CPU_ON. Sets the word at x0, and turns the core off once that is cleared.
.global stand_by
stand_by:
    str x0, [x0]
1:  yield
    ldr x1, [x0]
    cbnz x1, 1b
    ldr w0, ={CPU_OFF}
    hvc #0
.ltorg
