// Each routine touches the address in x0 with its first instruction.
.arch_extension fp
.arch_extension simd
.section .text.touch, "ax"

.macro touch name, instruction
.global \name
\name:
    \instruction
    ret
.endm

touch touch_read, "ldr w0, [x0]"
touch touch_write, "str wzr, [x0]"
touch touch_read_signed_byte, "ldrsb x0, [x0]"
touch touch_read_signed_byte_narrow, "ldrsb w0, [x0]"
touch touch_read_pair, "ldp w0, w1, [x0]"
touch touch_write_pair, "stp wzr, wzr, [x0]"
touch touch_read_and_step, "ldr w1, [x0], #4"
touch touch_write_and_step, "str wzr, [x0], #4"
touch touch_read_vector, "ldr s0, [x0]"
touch touch_read_exclusive, "ldxr w0, [x0]"
touch touch_zero_block, "dc zva, x0"
