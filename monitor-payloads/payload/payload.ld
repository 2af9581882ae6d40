/* The layout that bartizan_abi::monitor::PayloadHeader describes. */

ENTRY(payload_main)
EXTERN(payload_header payload_label)

PHDRS
{
    rodata PT_LOAD FLAGS(4);
    code PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
}

SECTIONS
{
    . = PAYLOAD_START;
    .rodata : { KEEP(*(.payload_header)) KEEP(*(.payload_label)) *(.rodata .rodata.* .got) } :rodata

    . = ALIGN(4K);
    payload_code = .;
    .text : { *(.text .text.*) } :code

    . = ALIGN(4K);
    payload_data = .;
    .data : { *(.data .data.*) } :data
    .bss : { *(.bss .bss.*) } :data

    payload_end = ALIGN(4K);

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
