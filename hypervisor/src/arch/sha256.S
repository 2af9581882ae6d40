// SHA-256's compression function (FIPS 180-4, 6.2.2) in the vector registers. Each entry point takes
// the state in x0, the blocks in x1, and in x2 how many go into a state, which is not zero.

.arch_extension fp
.arch_extension simd
.arch_extension sha2

// Four rounds. \k has their constants and \w0 their words, which make way for those of 16 rounds on.
.macro four_rounds k, w0, w1, w2, w3
    add     v8.4s, v\k\().4s, \w0\().4s
    mov     v9.16b, v2.16b
    sha256h q2, q3, v8.4s
    sha256h2 q3, q9, v8.4s
    .if \k < 28
    sha256su0 \w0\().4s, \w1\().4s
    sha256su1 \w0\().4s, \w2\().4s, \w3\().4s
    .endif
.endm

.macro sixteen_rounds k0, k1, k2, k3
    four_rounds \k0, v4, v5, v6, v7
    four_rounds \k1, v5, v6, v7, v4
    four_rounds \k2, v6, v7, v4, v5
    four_rounds \k3, v7, v4, v5, v6
.endm

// In a section of its own, which the linker drops for a board that lacks the extension.
.section .text.sha256_with_extension
.globl sha256_with_extension
sha256_with_extension:
    adr     x3, round_constants
    ld1     {v16.4s-v19.4s}, [x3], #64
    ld1     {v20.4s-v23.4s}, [x3], #64
    ld1     {v24.4s-v27.4s}, [x3], #64
    ld1     {v28.4s-v31.4s}, [x3]
    ld1     {v0.4s, v1.4s}, [x0]
1:  ld1     {v4.16b-v7.16b}, [x1], #64
    .irp    w, v4, v5, v6, v7
    rev32   \w\().16b, \w\().16b
    .endr
    mov     v2.16b, v0.16b
    mov     v3.16b, v1.16b
    sixteen_rounds 16, 17, 18, 19
    sixteen_rounds 20, 21, 22, 23
    sixteen_rounds 24, 25, 26, 27
    sixteen_rounds 28, 29, 30, 31
    add     v0.4s, v0.4s, v2.4s
    add     v1.4s, v1.4s, v3.4s
    subs    x2, x2, #1
    b.ne    1b
    st1     {v0.4s, v1.4s}, [x0]
    ret

// Adds one of the four sigma functions of \x to \sum. The lower-case ones only shift for their last term.
.macro add_sigma sum, x, first, second, third, rotates=1
    ushr    v8.4s, \x\().4s, #\first
    sli     v8.4s, \x\().4s, #32 - \first
    ushr    v9.4s, \x\().4s, #\second
    sli     v9.4s, \x\().4s, #32 - \second
    eor     v8.16b, v8.16b, v9.16b
    ushr    v9.4s, \x\().4s, #\third
    .if \rotates
    sli     v9.4s, \x\().4s, #32 - \third
    .endif
    eor     v8.16b, v8.16b, v9.16b
    add     \sum\().4s, \sum\().4s, v8.4s
.endm

// One round in each lane, with the constant at x3 and the words at x4.
.macro round a, b, c, d, e, f, g, h
    ld1r    {v10.4s}, [x3], #4
    ldr     q11, [x4], #16
    mov     v12.16b, \e\().16b
    bsl     v12.16b, \f\().16b, \g\().16b       // Ch
    add     v10.4s, v10.4s, v11.4s
    add     \h\().4s, \h\().4s, v12.4s
    add     \h\().4s, \h\().4s, v10.4s
    add_sigma \h, \e, 6, 11, 25
    add     \d\().4s, \d\().4s, \h\().4s
    eor     v12.16b, \a\().16b, \b\().16b
    bsl     v12.16b, \c\().16b, \b\().16b       // Maj
    add     \h\().4s, \h\().4s, v12.4s
    add_sigma \h, \a, 2, 13, 22
.endm

// The state is four states, word by word. Each lane takes its own quarter of the blocks.
.section .text.sha256_in_lanes
.globl sha256_in_lanes
sha256_in_lanes:
    sub     sp, sp, #64 * 16                    // the message schedule
    lsl     x5, x2, #6
1:  mov     x4, sp
2:  mov     x6, x1
    .irp    lane, 0, 1, 2, 3
    ld4     {v0.s-v3.s}[\lane], [x6], x5
    .endr
    .irp    w, v0, v1, v2, v3
    rev32   \w\().16b, \w\().16b
    .endr
    st1     {v0.4s-v3.4s}, [x4], #64
    add     x1, x1, #16
    sub     x6, x4, #16 * 16
    cmp     sp, x6
    b.ne    2b
    add     x6, sp, #64 * 16
3:  ldp     q0, q1, [x4, #-16 * 16]
    ldur    q2, [x4, #-7 * 16]
    ldur    q3, [x4, #-2 * 16]
    add     v0.4s, v0.4s, v2.4s
    add_sigma v0, v1, 7, 18, 3, 0
    add_sigma v0, v3, 17, 19, 10, 0
    str     q0, [x4], #16
    cmp     x4, x6
    b.ne    3b

    adr     x3, round_constants
    mov     x4, sp
    add     x7, x0, #64
    ld1     {v0.4s-v3.4s}, [x0]
    ld1     {v4.4s-v7.4s}, [x7]
4:  round   v0, v1, v2, v3, v4, v5, v6, v7
    round   v7, v0, v1, v2, v3, v4, v5, v6
    round   v6, v7, v0, v1, v2, v3, v4, v5
    round   v5, v6, v7, v0, v1, v2, v3, v4
    round   v4, v5, v6, v7, v0, v1, v2, v3
    round   v3, v4, v5, v6, v7, v0, v1, v2
    round   v2, v3, v4, v5, v6, v7, v0, v1
    round   v1, v2, v3, v4, v5, v6, v7, v0
    cmp     x4, x6
    b.ne    4b
    .irp    n, 0, 1, 2, 3, 4, 5, 6, 7
    ldr     q8, [x0, #16 * \n]
    add     v8.4s, v8.4s, v\n\().4s
    str     q8, [x0, #16 * \n]
    .endr
    subs    x2, x2, #1
    b.ne    1b
    mov     sp, x6
    ret

.section .rodata.sha256
.balign 16
round_constants:
    .word   0x428A2F98, 0x71374491, 0xB5C0FBCF, 0xE9B5DBA5, 0x3956C25B, 0x59F111F1, 0x923F82A4, 0xAB1C5ED5
    .word   0xD807AA98, 0x12835B01, 0x243185BE, 0x550C7DC3, 0x72BE5D74, 0x80DEB1FE, 0x9BDC06A7, 0xC19BF174
    .word   0xE49B69C1, 0xEFBE4786, 0x0FC19DC6, 0x240CA1CC, 0x2DE92C6F, 0x4A7484AA, 0x5CB0A9DC, 0x76F988DA
    .word   0x983E5152, 0xA831C66D, 0xB00327C8, 0xBF597FC7, 0xC6E00BF3, 0xD5A79147, 0x06CA6351, 0x14292967
    .word   0x27B70A85, 0x2E1B2138, 0x4D2C6DFC, 0x53380D13, 0x650A7354, 0x766A0ABB, 0x81C2C92E, 0x92722C85
    .word   0xA2BFE8A1, 0xA81A664B, 0xC24B8B70, 0xC76C51A3, 0xD192E819, 0xD6990624, 0xF40E3585, 0x106AA070
    .word   0x19A4C116, 0x1E376C08, 0x2748774C, 0x34B0BCB5, 0x391C0CB3, 0x4ED8AA4A, 0x5B9CCA4F, 0x682E6FF3
    .word   0x748F82EE, 0x78A5636F, 0x84C87814, 0x8CC70208, 0x90BEFFFA, 0xA4506CEB, 0xBEF9A3F7, 0xC67178F2
