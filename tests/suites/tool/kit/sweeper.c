/* Writes many pages once and a few again and again, while a tick's handler keeps a log far from them. */

#include "bartizan_runtime.h"

#define PAGE 4096u

static volatile unsigned ticks;

static void write_page(size_t page)
{
    ((volatile char *)bartizan_heap_start)[page * PAGE] = 1;
}

void bartizan_interrupt(uint32_t intid)
{
    (void)intid;
    write_page(500 + ticks++ % 2);
    bartizan_set_timer(bartizan_ticks() + bartizan_ticks_per_second() / 200);
}

int main(void)
{
    bartizan_set_timer(0);
    bartizan_enable_interrupt(BARTIZAN_VIRTUAL_TIMER_INTID, BARTIZAN_LEVEL);
    bartizan_unmask_interrupts();
    for (size_t page = 100; page < 200; page++) {
        write_page(page);
    }
    for (unsigned lap = 0; lap < 20; lap++) {
        for (size_t page = 0; page < 40; page++) {
            write_page(page);
        }
    }
    while (ticks < 4) {
        bartizan_sleep();
    }
    return 0;
}
