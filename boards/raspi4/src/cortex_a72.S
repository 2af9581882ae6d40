// What the Cortex-A72 needs from a firmware, and the stock stub does not do.

.text

// Sets this core's CPUACTLR_EL1, which the stub lets EL2 write. It needs no stack, and overwrites x9
// and x10.
.globl apply_workarounds
apply_workarounds:
    mrs     x9, s3_1_c15_c2_0
    ldr     x10, ={WORKAROUNDS}
    orr     x9, x9, x10
    msr     s3_1_c15_c2_0, x9
    isb
    dsb     sy
    ret
.ltorg

// Where the stub sends each core but the first.
.globl raspi4_other_core
raspi4_other_core:
    bl      apply_workarounds
    b       other_core

.globl clear_branch_history
clear_branch_history:
    mov     x9, #{HISTORY}
1:  b       2f
2:  subs    x9, x9, #1
    b.ne    1b
    dsb     nsh                         // nothing later was predicted from the old history
    isb
    ret
