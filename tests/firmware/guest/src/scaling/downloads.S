// A program to download. It stores the first word at DATA where the second points, and sleeps.
.section .rodata.download, "a"
.balign 4
.global reporter
reporter:
    mov x0, #{DATA_HIGH}
    add x0, x0, #{DATA_LOW}
    ldp x1, x2, [x0]
    str x1, [x2]
1:  wfi
    b 1b
    .skip reporter + {SIZE} - .
