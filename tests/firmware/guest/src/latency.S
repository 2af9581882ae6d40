// Vectors that mark each interrupt for tests/counter, and then go on to the usual ones.
.section .text.vectors, "ax"
.balign 2048
.global marked_vectors
marked_vectors:
.set    offset, 0
.rept   16
.balign 128
.if offset % 0x200 == 0x80
    movz    xzr, #0xba28
.endif
    b       vectors + offset
.set    offset, offset + 128
.endr
.text
