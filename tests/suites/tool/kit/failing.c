/* Fails in another way at each boot. */

#include "bartizan_runtime.h"
#include "bartizan_watchdog.h"

static volatile int setpoint = 100;

/* Fills a frame that is larger than the stack. */
static __attribute__((noinline)) void overflow(size_t size)
{
    volatile uint8_t frame[size];

    do {
        frame[--size] = 0;
    } while (size > 0);
    bartizan_print("setpoint ");
    bartizan_print_number((uint64_t)setpoint + frame[0], 10);
    bartizan_print("\n");
}

void bartizan_interrupt(uint32_t intid)
{
    (void)intid;
}

int main(void)
{
    uint32_t failures = 0;

    (void)bartizan_reset_cause(&failures);
    if (failures == 0) {
        __builtin_trap();
    }
    if (failures == 1) {
        bartizan_write32(0x50000000, 1);
    }
    if (failures == 2) {
        overflow(20000);
        overflow(50000);
    }
    return 7;
}
