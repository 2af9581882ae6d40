// Turns the MMU on, since a channel must be mapped write-back, and calls main. The hypervisor has
// zeroed all RAM.

#define DEVICE_BLOCK 0x0060000000000401 // never executed, accessed, attribute 0
#define MEMORY_BLOCK 0x705              // accessed, inner-shareable, attribute 1
#define MAIR 0xFF04                     // attribute 0 is Device-nGnRE, and 1 is write-back
#define TCR 0x80803520                  // 32-bit addresses, 4 KiB pages, cached walks, no TTBR1
#define SCTLR 0x30D01805                // the MMU and both caches on
#define PSCI_SYSTEM_OFF 0x84000008

.text
.global _start
_start:
    ldr x0, =MAIR
    msr mair_el1, x0
    ldr x0, =TCR
    msr tcr_el1, x0
    ldr x0, =table
    msr ttbr0_el1, x0
    isb
    ldr x0, =SCTLR
    msr sctlr_el1, x0
    isb
    ldr x0, =stack_end
    mov sp, x0
    bl main
    ldr x0, =PSCI_SYSTEM_OFF
    hvc #0

.section .rodata
.balign 64
table:
    .quad 0x00000000 + DEVICE_BLOCK
    .quad 0x40000000 + MEMORY_BLOCK     // RAM
    .quad 0x80000000 + MEMORY_BLOCK     // channels
    .quad 0

.bss
.balign 16
    .skip 8192
stack_end:
