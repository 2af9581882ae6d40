/* The hypervisor in memory. A board's build script defines LOAD_ADDRESS, and the most CORES that it has. */

ENTRY(_start)

SECTIONS {
    . = LOAD_ADDRESS;
    .text : { KEEP(*(.header)) *(.text .text.*) }

    . = ALIGN(4K);
    CONSTANTS = .;
    .rodata : { *(.rodata .rodata.*) *(.got .got.*) }

    . = ALIGN(4K);
    VARIABLES = .;
    .data : { *(.data .data.*) }
    /* The boot image carries these as zeros, so nothing clears them. */
    .bss (NOLOAD) : { *(.bss .bss.*) }
    .stacks ALIGN(4K) (NOLOAD) : { STACKS = .; . += CORES * STACK_SIZE; }

    FOOTPRINT = ABSOLUTE(. - LOAD_ADDRESS);
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}

ASSERT(FOOTPRINT <= 2M, "the hypervisor is larger than MAX_FOOTPRINT")
