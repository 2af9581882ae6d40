/* A guest relocates itself, so this address matters only to a loader that takes the ELF file. */
ENTRY(image_start)

SECTIONS
{
    . = 0x40200000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .hash : { *(.hash) }
    .gnu.hash : { *(.gnu.hash) }
    .rela.dyn : ALIGN(8) {
        relocations_start = .;
        *(.rela .rela.*)
        relocations_end = .;
    }

    /* Data has pages of its own: an emulator slows down on writes beside code. */
    .data : ALIGN(4096) { *(.data .data.*) . = ALIGN(8); }
    .got : { *(.got .got.*) }
    .dynamic : { *(.dynamic) }
    .bss : ALIGN(4096) {
        bss_start = .;
        *(.bss .bss.*)
    }
    .stack : ALIGN(4096) { *(.stack) }
    .other_stacks : { KEEP(*(.other_stacks)) }
    image_end = .;

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .interp) }
}
