.macro address register, symbol
    adrp \register, \symbol
    add \register, \register, :lo12:\symbol
.endm

// Applies a data-cache operation to the whole image. Overwrites x1 to x3.
.macro image_lines operation
    mrs x3, ctr_el0
    ubfx x3, x3, #16, #4            // DminLine
    mov x1, #4
    lsl x3, x1, x3
    address x1, image_start
    address x2, image_end
0:  dc \operation, x1
    add x1, x1, x3
    cmp x1, x2
    b.lo 0b
    dsb sy
.endm

.section .text.start, "ax"
.global image_start
image_start:
    b first_core
    .long 0
    .quad 0                         // text_offset
    .quad image_end - image_start
    .quad 0b1010                    // little-endian, 4 KiB pages, anywhere in RAM
    .quad 0, 0, 0
    .ascii "ARM\x64"
    .long 0

// x0: the device tree.
first_core:
    mov x19, x0
    // The writes below go past the caches. A dirty line that the loader left could overwrite them.
    image_lines civac

    // Every relocation is R_AARCH64_RELATIVE: an address, a type and an addend.
    address x0, image_start
    mov x1, #{LINK_ADDRESS}
    sub x0, x0, x1
    address x1, relocations_start
    address x2, relocations_end
1:  cmp x1, x2
    b.hs 2f
    ldr x3, [x1]
    ldr x4, [x1, #16]
    add x4, x4, x0
    str x4, [x3, x0]
    add x1, x1, #24
    b 1b

2:  address x1, bss_start
    address x2, image_end
3:  stp xzr, xzr, [x1], #16
    cmp x1, x2
    b.lo 3b

    mov x0, #0
    bl prepare_core
    mov x0, x19
    bl {map_image}
    // All that was written so far went past the caches. Drop any line that would hide it.
    dsb sy
    image_lines ivac
    bl enable_mmu
    mov x0, x19
    b {first_main}

// x0: the core's number.
.global secondary_core
secondary_core:
    bl prepare_core
    bl enable_mmu
    b {secondary_main}

// Gives core x0 its number, vectors and stack.
prepare_core:
    msr tpidr_el1, x0
    address x1, vectors
    msr vbar_el1, x1
    address x1, stacks + {STACK_SIZE}
    mov x2, #{STACK_SIZE}
    madd x1, x0, x2, x1
    msr spsel, #1
    mov sp, x1
    isb                             // From here a fault reaches our vectors.
    ret

// Touches no memory, since this core does not yet see what the others have cached.
enable_mmu:
    mov x1, #{MAIR}
    msr mair_el1, x1
    ldr x1, ={TCR}
    msr tcr_el1, x1
    address x1, {table}
    msr ttbr0_el1, x1
    // The new registers take effect first. Then whatever the TLB and the instruction cache hold
    // from before is dropped, and that completes before the MMU goes on.
    isb
    tlbi vmalle1
    ic iallu
    dsb nsh
    isb
    ldr x1, ={SCTLR}
    msr sctlr_el1, x1
    isb                             // The next fetch is translated.
    ret
.ltorg

// The first core's stack has a section of its own, so that it can be pinned without the others.
.section .stack, "aw", %nobits
stacks:
    .skip {STACK_SIZE}
.section .other_stacks, "aw", %nobits
    .skip {STACK_SIZE} * ({MAX_CORES} - 1)
