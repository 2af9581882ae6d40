/* The capitals come from bartizan_abi::pager::worker, by way of start.S. */

ENTRY(entry)

SECTIONS
{
    . = PROGRAM;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.* .got) }

    /* The crates keep what they have detected about the CPU here, unless that is known already. */
    .data : { *(.data .data.* .bss .bss.*) }

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}

ASSERT(entry == ENTRY_POINT, "the entry point has moved")
ASSERT(SIZEOF(.data) == 0, "the worker is mapped read-only, so it can have no variables")
