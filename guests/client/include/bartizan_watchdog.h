/*
 * A Bartizan domain's watchdog, its failures, and the cause of its last reset.
 *
 * For AArch64 with GCC or Clang, as C99 or C++. It needs no C library and no mapping, and any core
 * may call it at EL1, from a thread or a handler.
 */

#ifndef BARTIZAN_WATCHDOG_H
#define BARTIZAN_WATCHDOG_H

#include <stdint.h>

#define BARTIZAN_FEED_WATCHDOG_CALL 0xC600000Eu
#define BARTIZAN_RESET_CAUSE_CALL 0xC600000Fu
#define BARTIZAN_FAIL_CALL 0xC6000011u

/* Why a domain booted. */
enum bartizan_reset {
    BARTIZAN_RESET_UNKNOWN = -1, /* the hypervisor is too old to say */
    BARTIZAN_RESET_BOARD = 0,    /* it has not been reset since the board was */
    BARTIZAN_RESET_REQUESTED = 1,
    BARTIZAN_RESET_FAULT = 2,
    BARTIZAN_RESET_BASE = 3,    /* the base restarted it, or gave it a new program */
    BARTIZAN_RESET_RELEASE = 4, /* an operator released the device */
    BARTIZAN_RESET_WATCHDOG = 5,
    BARTIZAN_RESET_UPDATE = 6
};

/* Makes a call that has no arguments. Returns its x0, and leaves its x1 in `second`. */
static inline int64_t bartizan_call(uint32_t function, uint64_t *second)
{
    int64_t x0 = 0;
    uint64_t x1 = 0;

    __asm__ __volatile__("mov w0, %w2; hvc #0; mov %0, x0; mov %1, x1"
                         : "=r"(x0), "=r"(x1)
                         : "r"(function)
                         : "x0", "x1", "x2", "x3", "memory");
    *second = x1;
    return x0;
}

/* Feeds the watchdog. Returns its period in milliseconds, or -1 if the domain has none. */
static inline int64_t bartizan_watchdog_feed(void)
{
    uint64_t unused = 0;

    return bartizan_call(BARTIZAN_FEED_WATCHDOG_CALL, &unused);
}

/* Returns why this boot began. Unless it is null, `failures` gets how many boots in a row have failed. */
static inline enum bartizan_reset bartizan_reset_cause(uint32_t *failures)
{
    uint64_t count = 0;
    const int64_t cause = bartizan_call(BARTIZAN_RESET_CAUSE_CALL, &count);

    if (failures) {
        *failures = cause < 0 ? 0 : (uint32_t)count;
    }
    return cause < 0 ? BARTIZAN_RESET_UNKNOWN : (enum bartizan_reset)cause;
}

/* Ends this boot as a fault at that address and pc, so that `on_fault` applies and the proxy hears of it. */
__attribute__((noreturn)) static inline void bartizan_fail(uint64_t address, uint64_t pc)
{
    for (;;) {
        __asm__ __volatile__("mov w0, %w0; mov x1, %1; mov x2, %2; hvc #0"
                             :
                             : "r"(BARTIZAN_FAIL_CALL), "r"(address), "r"(pc)
                             : "x0", "x1", "x2", "x3", "memory");
    }
}

/* One word for a cause, for a log. */
static inline const char *bartizan_reset_name(enum bartizan_reset cause)
{
    switch (cause) {
    case BARTIZAN_RESET_BOARD:
        return "board";
    case BARTIZAN_RESET_REQUESTED:
        return "requested";
    case BARTIZAN_RESET_FAULT:
        return "fault";
    case BARTIZAN_RESET_BASE:
        return "base";
    case BARTIZAN_RESET_RELEASE:
        return "release";
    case BARTIZAN_RESET_WATCHDOG:
        return "watchdog";
    case BARTIZAN_RESET_UPDATE:
        return "update";
    default:
        return "unknown";
    }
}

#endif
