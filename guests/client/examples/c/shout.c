/*
 * A guest that sends back in upper case whatever arrives on the system's first channel, and sleeps
 * until the doorbell when it can do nothing. Build it from guests/client:
 *
 *     aarch64-linux-gnu-gcc -std=c99 -O2 -Iinclude -ffreestanding -mgeneral-regs-only -nostdlib -static \
 *         -Wl,-Ttext-segment=0x40000000 examples/c/start.S examples/c/shout.c -o shout.elf
 */

#include "bartizan_channel.h"

/* As `bartizan check` prints them. */
#define CHANNEL_ADDRESS 0x80000000u
#define CHANNEL_INDEX 0u
#define DOORBELL 64u

#define REGISTER(address) (*(volatile uint32_t *)(uintptr_t)(address))
#define GICD_CTLR REGISTER(0x08000000u)
#define GICD_IGROUPR REGISTER(0x08000080u + DOORBELL / 32 * 4)
#define GICD_ISENABLER REGISTER(0x08000100u + DOORBELL / 32 * 4)
#define GICD_ITARGETSR REGISTER(0x08000800u + DOORBELL / 4 * 4)
#define GICD_ICFGR REGISTER(0x08000C00u + DOORBELL / 16 * 4)
#define GICC_CTLR REGISTER(0x08010000u)
#define GICC_PMR REGISTER(0x08010004u)
#define GICC_IAR REGISTER(0x0801000Cu)
#define GICC_EOIR REGISTER(0x08010010u)
#define GICR_WAKER REGISTER(0x080A0014u)
#define GICD_CTLR_ARE_AND_GROUP_1 0x12u
#define GICD_ICFGR_EDGE 2u

#define READ(name, value) __asm__ __volatile__("mrs %0, " #name : "=r"(value))
#define WRITE(name, value) __asm__ __volatile__("msr " #name ", %0; isb" : : "r"((uint64_t)(value)))

static int has_gicv3(void)
{
    uint64_t features = 0;

    READ(id_aa64pfr0_el1, features);
    return ((features >> 24) & 0xFu) != 0;
}

static void enable_doorbell(void)
{
    GICD_ICFGR = GICD_ICFGR_EDGE << (DOORBELL % 16 * 2);
    if (has_gicv3()) {
        GICD_CTLR = GICD_CTLR_ARE_AND_GROUP_1;
        GICD_IGROUPR = 1u << (DOORBELL % 32);
        GICR_WAKER = 0;
        WRITE(icc_sre_el1, 1);
        WRITE(icc_pmr_el1, 0xFF);
        WRITE(icc_igrpen1_el1, 1);
    } else {
        GICD_CTLR = 1;
        GICD_ITARGETSR = 1u << (DOORBELL % 4 * 8);
        GICC_PMR = 0xFF;
        GICC_CTLR = 1;
    }
    GICD_ISENABLER = 1u << (DOORBELL % 32);
}

/* Interrupts stay masked, so a ring since the last look at the channel ends the sleep at once. */
static void sleep_until_rung(void)
{
    __asm__ __volatile__("wfi" : : : "memory");
    if (has_gicv3()) {
        uint64_t interrupt = 0;

        READ(icc_iar1_el1, interrupt);
        WRITE(icc_eoir1_el1, interrupt);
    } else {
        GICC_EOIR = GICC_IAR;
    }
    __asm__ __volatile__("dsb sy" : : : "memory");
}

int main(void)
{
    struct bartizan_channel channel;

    if (bartizan_channel_open(&channel, (void *)(uintptr_t)CHANNEL_ADDRESS, CHANNEL_INDEX) != 0) {
        return 1;
    }
    enable_doorbell();
    for (;;) {
        uint8_t text[500];
        const size_t length = bartizan_channel_read(&channel, text, sizeof text);
        size_t sent;

        for (size_t i = 0; i < length; i++) {
            if (text[i] >= 'a' && text[i] <= 'z') {
                text[i] = (uint8_t)(text[i] - 'a' + 'A');
            }
        }
        sent = bartizan_channel_write(&channel, text, length);
        while (sent < length) {
            sleep_until_rung();
            sent += bartizan_channel_write(&channel, text + sent, length - sent);
        }
        if (length == 0) {
            sleep_until_rung();
        }
    }
}
