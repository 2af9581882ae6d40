/* Talks to an echo, feeds its watchdog and hangs. After the restart it faults, and then powers off. */

#include "bartizan_channel.h"
#include "bartizan_runtime.h"
#include "bartizan_watchdog.h"

static volatile int was_rung;
static volatile double half = 0.5;
static int is_constructed;

__attribute__((constructor)) static void construct(void)
{
    is_constructed = 1;
}

void bartizan_interrupt(uint32_t intid)
{
    was_rung |= intid == BARTIZAN_CHANNEL_JOBS_INTID;
}

static void say(const char *what, uint64_t number)
{
    bartizan_print(what);
    bartizan_print_number(number, 10);
    bartizan_print("\n");
}

static void talk(void)
{
    struct bartizan_channel jobs;
    char reply[7] = {0};
    size_t length = 0;

    if (bartizan_channel_open(&jobs, (void *)BARTIZAN_CHANNEL_JOBS_BASE, BARTIZAN_CHANNEL_JOBS_INDEX) != 0) {
        return;
    }
    bartizan_enable_interrupt(BARTIZAN_CHANNEL_JOBS_INTID, BARTIZAN_EDGE);
    bartizan_unmask_interrupts();
    (void)bartizan_channel_write(&jobs, "hello\n", 6);
    while (length < 6 || !was_rung) {
        length += bartizan_channel_read(&jobs, reply + length, 6 - length);
        (void)bartizan_watchdog_feed();
    }
    bartizan_print("heard ");
    bartizan_print(reply);
}

int main(void)
{
    uint32_t failures = 0;
    const enum bartizan_reset cause = bartizan_reset_cause(&failures);

    bartizan_print(bartizan_reset_name(cause));
    say(", failures ", failures);
    if (cause == BARTIZAN_RESET_BOARD) {
        const int has_tree = memcmp((const void *)BARTIZAN_DEVICE_TREE, "\xD0\x0D\xFE\xED", 4) == 0;

        say("checks passed: ", (uint64_t)(has_tree + is_constructed + (half + half > 0.9)));
        talk();
        const uint64_t period = (uint64_t)bartizan_watchdog_feed();
        const uint64_t end = bartizan_ticks() + bartizan_ticks_per_second() * period * 3 / 2000;

        while (bartizan_ticks() < end) {
            (void)bartizan_watchdog_feed();
        }
        say("hanging, having outlived a period of ", period);
        for (;;) {
            bartizan_sleep();
        }
    }
    if (cause == BARTIZAN_RESET_WATCHDOG) {
        __builtin_trap();
    }
    return 0;
}
