ENTRY(_start)

PHDRS
{
    start PT_LOAD FLAGS(5);
    stack PT_LOAD FLAGS(6);
    code PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
}

/* Each section starts a page, so that `paging` can pin one without its neighbours. */
SECTIONS
{
    .start : { KEEP(*(.start)) } > RAM :start
    /* Only what has run already lies below it, so an overflow changes nothing, and faults where RAM ends. */
    .stack (NOLOAD) : ALIGN(4096) { *(.stack) } > RAM :stack
    .text : ALIGN(4096) { *(.text .text.*) } > RAM :code
    .rodata : ALIGN(4096) {
        *(.rodata .rodata.*)
        . = ALIGN(8);
        bartizan_constructors = .;
        KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
        QUAD(0)
    } > RAM :code
    .data : ALIGN(4096) { *(.data .data.* .got .got.*) } > RAM :data
    .bss (NOLOAD) : ALIGN(4096) { *(.bss .bss.* COMMON) } > RAM :data

    bartizan_heap_start = ALIGN(4096);
    bartizan_heap_end = ORIGIN(RAM) + LENGTH(RAM);

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .note.*) }
}
