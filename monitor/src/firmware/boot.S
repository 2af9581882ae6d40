// Entry, at EL1 with the MMU off and RAM zeroed.

.global RUNTIME_START, RUNTIME_END
.set RUNTIME_START, {start}
.set RUNTIME_END, {end}

.macro reset_stack
    adrp x9, runtime_stack_top
    mov sp, x9
.endm

.section .text.entry, "ax"
.global runtime_entry
runtime_entry:
    msr daifset, #0xF
    msr spsel, #1
    adrp x9, runtime_vectors
    add x9, x9, :lo12:runtime_vectors
    msr vbar_el1, x9
    isb                             // From here a fault reaches our vectors.
    reset_stack
    bl {prepare}

    // Those writes went round the cache. Drop any line that would hide them, in steps of the
    // smallest line that the architecture allows.
    dsb sy
    adrp x9, runtime_data
    adrp x10, runtime_stack_top
1:  dc civac, x9
    add x9, x9, #16
    cmp x9, x10
    b.lo 1b
    // Nothing is known of the TLB yet. It has to be empty, the lines gone and the translation
    // registers in effect before the MMU goes on.
    tlbi vmalle1
    dsb sy
    isb
    msr sctlr_el1, x0
    isb                             // The next fetch is translated.
    b {mapped}

// Any exception that the runtime itself takes. The stack may be the cause.
.global runtime_exception
runtime_exception:
    reset_stack
    b {crashed}
