/*
 * What start.S and runtime.c give a guest that has no RTOS: a console, interrupts and a timer, on its
 * first core. `main` starts with the MMU on and interrupts masked. If it returns 0 the domain powers off,
 * and anything else is a fault.
 */

#ifndef BARTIZAN_RUNTIME_H
#define BARTIZAN_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#include "bartizan_domain.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A device's register. The hypervisor emulates only plain loads and stores, and through a volatile
 * pointer the compiler may choose one that writes its address back.
 */
static inline uint32_t bartizan_read32(uintptr_t address)
{
    uint32_t value = 0;

    __asm__ __volatile__("ldr %w0, [%1]" : "=r"(value) : "r"(address) : "memory");
    return value;
}

static inline void bartizan_write32(uintptr_t address, uint32_t value)
{
    __asm__ __volatile__("str %w0, [%1]" : : "r"(value), "r"(address) : "memory");
}

/* The guest defines this. It is called for each interrupt, with the others masked. */
void bartizan_interrupt(uint32_t intid);

/* A doorbell is an edge. The timer and the devices are levels, which the handler has to clear. */
enum bartizan_trigger { BARTIZAN_LEVEL, BARTIZAN_EDGE };

/* Sends an interrupt to this core. Call it with interrupts masked. */
void bartizan_enable_interrupt(uint32_t intid, enum bartizan_trigger trigger);

static inline void bartizan_mask_interrupts(void)
{
    __asm__ __volatile__("msr daifset, #2" : : : "memory");
}

/* The barrier has a waiting interrupt taken here, however soon they are masked again. */
static inline void bartizan_unmask_interrupts(void)
{
    __asm__ __volatile__("msr daifclr, #2; isb" : : : "memory");
}

/* Sleeps until an interrupt waits, even a masked one. So mask, look for work, and only then sleep. */
static inline void bartizan_sleep(void)
{
    __asm__ __volatile__("dsb sy; wfi" : : : "memory");
}

/* The counter, and how far it goes in a second. That differs between boards. */
uint64_t bartizan_ticks(void);
uint64_t bartizan_ticks_per_second(void);

/* Holds BARTIZAN_VIRTUAL_TIMER_INTID raised from the time that the counter reaches `ticks`. */
void bartizan_set_timer(uint64_t ticks);

/* Writes to the console. The hypervisor shows whole lines. */
void bartizan_print(const char *text);
void bartizan_print_number(uint64_t number, unsigned base);

__attribute__((noreturn)) void bartizan_power_off(void);
__attribute__((noreturn)) void bartizan_restart(void);

/* GCC calls these even in freestanding code. A C library's own take their place. */
void *memcpy(void *to, const void *from, size_t size);
void *memmove(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);
int memcmp(const void *left, const void *right, size_t size);

/* The RAM that the program leaves free, which starts as zeros. */
extern char bartizan_heap_start[], bartizan_heap_end[];

#ifdef __cplusplus
}
#endif

#endif
