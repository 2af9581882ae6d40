/* The console, the GIC and the timer of a guest that has no RTOS. */

#include "bartizan_runtime.h"
#include "bartizan_watchdog.h"

#define READ(name, value) __asm__ __volatile__("isb; mrs %0, " #name : "=r"(value) : : "memory")
#define WRITE(name, value) \
    __asm__ __volatile__("msr " #name ", %0; isb" : : "r"((uint64_t)(value)) : "memory")

#define UARTDR 0x00u
#define UARTFR 0x18u
#define UARTFR_TXFF 0x20u

#define GICD_CTLR 0x000u
#define GICD_IGROUPR 0x080u
#define GICD_ISENABLER 0x100u
#define GICD_ITARGETSR 0x800u
#define GICD_ICFGR 0xC00u
#define GICD_CTLR_ARE_AND_GROUP_1 0x12u
#define GICC_CTLR 0x00u
#define GICC_PMR 0x04u
#define GICC_IAR 0x0Cu
#define GICC_EOIR 0x10u
#define GICR_WAKER 0x14u
#define GICR_SGI_FRAME 0x10000u
#define FIRST_SPI 32u
#define FIRST_SPECIAL_INTID 1020u

#define PSCI_SYSTEM_OFF 0x84000008u
#define PSCI_SYSTEM_RESET 0x84000009u

/* start.S calls these. */
void bartizan_start(void);
void bartizan_take_interrupt(void);
void bartizan_take_exception(void);
int main(void);

/* link.ld ends this list with a null. */
extern void (*const bartizan_constructors[])(void);

void bartizan_start(void)
{
#if BARTIZAN_GIC_VERSION == 3
    bartizan_write32(BARTIZAN_GIC_BASE + GICD_CTLR, GICD_CTLR_ARE_AND_GROUP_1);
    bartizan_write32(BARTIZAN_GIC_BASE_1 + GICR_WAKER, 0);
    WRITE(icc_sre_el1, 1);
    WRITE(icc_pmr_el1, 0xFF);
    WRITE(icc_igrpen1_el1, 1);
#else
    bartizan_write32(BARTIZAN_GIC_BASE + GICD_CTLR, 1);
    bartizan_write32(BARTIZAN_GIC_BASE_1 + GICC_PMR, 0xFF);
    bartizan_write32(BARTIZAN_GIC_BASE_1 + GICC_CTLR, 1);
#endif
    for (size_t i = 0; bartizan_constructors[i]; i++) {
        bartizan_constructors[i]();
    }
    const int status = main();

    if (status != 0) {
        bartizan_print("\nmain has failed\n");
        bartizan_fail((uint32_t)status, (uintptr_t)main);
    }
    bartizan_power_off();
}

static void set_bits(uintptr_t address, uint32_t bits)
{
    bartizan_write32(address, bartizan_read32(address) | bits);
}

void bartizan_enable_interrupt(uint32_t intid, enum bartizan_trigger trigger)
{
    const uint32_t edge = 2u << (intid % 16 * 2);
    uintptr_t frame = BARTIZAN_GIC_BASE;
    uint32_t configuration;

#if BARTIZAN_GIC_VERSION == 3
    if (intid < FIRST_SPI) {
        frame = BARTIZAN_GIC_BASE_1 + GICR_SGI_FRAME;
    }
    set_bits(frame + GICD_IGROUPR + intid / 32 * 4, 1u << (intid % 32));
#else
    if (intid >= FIRST_SPI) {
        set_bits(frame + GICD_ITARGETSR + intid / 4 * 4, 1u << (intid % 4 * 8));
    }
#endif
    configuration = bartizan_read32(frame + GICD_ICFGR + intid / 16 * 4) & ~edge;
    configuration |= trigger == BARTIZAN_EDGE ? edge : 0;
    bartizan_write32(frame + GICD_ICFGR + intid / 16 * 4, configuration);
    bartizan_write32(frame + GICD_ISENABLER + intid / 32 * 4, 1u << (intid % 32));
}

void bartizan_take_interrupt(void)
{
    uint64_t acknowledged = 0;

#if BARTIZAN_GIC_VERSION == 3
    READ(icc_iar1_el1, acknowledged);
#else
    acknowledged = bartizan_read32(BARTIZAN_GIC_BASE_1 + GICC_IAR);
#endif
    const uint32_t intid = acknowledged & 0x3FFu;

    if (intid >= FIRST_SPECIAL_INTID) {
        return;
    }
    /* The handler reads only after the acknowledgement, and has cleared its device before the end. */
    __asm__ __volatile__("dsb sy" : : : "memory");
    bartizan_interrupt(intid);
    __asm__ __volatile__("dsb sy" : : : "memory");
#if BARTIZAN_GIC_VERSION == 3
    WRITE(icc_eoir1_el1, acknowledged);
#else
    bartizan_write32(BARTIZAN_GIC_BASE_1 + GICC_EOIR, (uint32_t)acknowledged);
#endif
}

void bartizan_take_exception(void)
{
    uint64_t syndrome = 0;
    uint64_t pc = 0;
    uint64_t address = 0;

    READ(esr_el1, syndrome);
    READ(elr_el1, pc);
    READ(far_el1, address);
    bartizan_print("\nexception: ESR 0x");
    bartizan_print_number(syndrome, 16);
    bartizan_print(", pc 0x");
    bartizan_print_number(pc, 16);
    bartizan_print(", FAR 0x");
    bartizan_print_number(address, 16);
    bartizan_print("\n");
    bartizan_fail(address, pc);
}

uint64_t bartizan_ticks(void)
{
    uint64_t ticks = 0;

    READ(cntvct_el0, ticks);
    return ticks;
}

uint64_t bartizan_ticks_per_second(void)
{
    uint64_t frequency = 0;

    READ(cntfrq_el0, frequency);
    return frequency;
}

void bartizan_set_timer(uint64_t ticks)
{
    WRITE(cntv_cval_el0, ticks);
    WRITE(cntv_ctl_el0, 1);
}

static void put(char character)
{
    while (bartizan_read32(BARTIZAN_CONSOLE_BASE + UARTFR) & UARTFR_TXFF) {
    }
    bartizan_write32(BARTIZAN_CONSOLE_BASE + UARTDR, (uint8_t)character);
}

void bartizan_print(const char *text)
{
    for (; *text; text++) {
        if (*text == '\n') {
            put('\r');
        }
        put(*text);
    }
}

void bartizan_print_number(uint64_t number, unsigned base)
{
    char digits[65];
    size_t first = sizeof digits - 1;

    if (base < 2 || base > 16) {
        base = 10;
    }
    digits[first] = 0;
    do {
        digits[--first] = "0123456789abcdef"[number % base];
        number /= base;
    } while (number);
    bartizan_print(&digits[first]);
}

__attribute__((noreturn)) static void end(uint32_t function)
{
    for (;;) {
        __asm__ __volatile__("mov w0, %w0; hvc #0" : : "r"(function) : "x0", "x1", "x2", "x3", "memory");
    }
}

void bartizan_power_off(void)
{
    end(PSCI_SYSTEM_OFF);
}

void bartizan_restart(void)
{
    end(PSCI_SYSTEM_RESET);
}

/* `volatile` keeps the compiler from turning each of these loops into a call of itself. */

__attribute__((weak)) void *memmove(void *to, const void *from, size_t size)
{
    volatile unsigned char *out = (unsigned char *)to;
    const unsigned char *in = (const unsigned char *)from;
    const int is_backwards = (uintptr_t)to > (uintptr_t)from;

    for (size_t i = 0; i < size; i++) {
        const size_t at = is_backwards ? size - 1 - i : i;

        out[at] = in[at];
    }
    return to;
}

__attribute__((weak)) void *memcpy(void *to, const void *from, size_t size)
{
    return memmove(to, from, size);
}

__attribute__((weak)) void *memset(void *to, int byte, size_t size)
{
    volatile unsigned char *out = (unsigned char *)to;

    for (size_t i = 0; i < size; i++) {
        out[i] = (unsigned char)byte;
    }
    return to;
}

__attribute__((weak)) int memcmp(const void *left, const void *right, size_t size)
{
    const volatile unsigned char *a = (const unsigned char *)left;
    const unsigned char *b = (const unsigned char *)right;

    for (size_t i = 0; i < size; i++) {
        if (a[i] != b[i]) {
            return a[i] - b[i];
        }
    }
    return 0;
}
