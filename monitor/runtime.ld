/* RUNTIME_START and RUNTIME_END come from bartizan_abi::monitor::RUNTIME, by way of boot.S. */

ENTRY(runtime_entry)

PHDRS
{
    code PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
}

SECTIONS
{
    . = RUNTIME_START;
    .text : { *(.text.entry) *(.text .text.*) } :code

    . = ALIGN(4K);
    runtime_rodata = .;
    .rodata : { *(.rodata .rodata.* .got) } :rodata

    . = ALIGN(4K);
    runtime_data = .;
    .data : { *(.data .data.*) } :data
    .bss : {
        *(.bss .bss.*)
        . = ALIGN(4K);
        runtime_guard = .;
        . += 4K + 128K;
        runtime_stack_top = .;
    } :data

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}

ASSERT(runtime_stack_top <= RUNTIME_END, "the runtime does not fit")
