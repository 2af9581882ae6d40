/*
 * A guest to start from, which `bartizan kit` never replaces. It says why it booted, feeds its watchdog
 * at each tick, and sends back whatever arrives on its channels.
 */

#include "bartizan_channel.h"
#include "bartizan_runtime.h"
#include "bartizan_watchdog.h"

#define TICKS_PER_SECOND 100u

/* A channel, and the bytes that it has not yet had room to send back. */
struct echo {
    uintptr_t base;
    uint32_t index;
    uint32_t doorbell;
    struct bartizan_channel channel;
    uint8_t bytes[256];
    size_t length;
    size_t sent;
};

#define ECHO(name, address, number, intid) {.base = (address), .index = (number), .doorbell = (intid)},
static struct echo echoes[] = {BARTIZAN_FOR_EACH_CHANNEL(ECHO){.base = 0}};

static uint64_t next_tick;
static volatile int has_work;

void bartizan_interrupt(uint32_t intid)
{
    if (intid == BARTIZAN_VIRTUAL_TIMER_INTID) {
        next_tick += bartizan_ticks_per_second() / TICKS_PER_SECOND;
        bartizan_set_timer(next_tick);
    }
    has_work = 1;
}

/* Moves one buffer's worth, so that no peer can keep the loop from its other work. */
static void serve(struct echo *echo)
{
    size_t written;

    if (echo->sent == echo->length) {
        echo->length = bartizan_channel_read(&echo->channel, echo->bytes, sizeof echo->bytes);
        echo->sent = 0;
    }
    written = bartizan_channel_write(&echo->channel, echo->bytes + echo->sent, echo->length - echo->sent);
    echo->sent += written;
    if (written > 0) {
        has_work = 1;
    }
}

int main(void)
{
    bartizan_print(BARTIZAN_DOMAIN_NAME " is up; reset cause: ");
    bartizan_print(bartizan_reset_name(bartizan_reset_cause(NULL)));
    bartizan_print("\n");

    for (struct echo *echo = echoes; echo->base; echo++) {
        if (bartizan_channel_open(&echo->channel, (void *)echo->base, echo->index) != 0) {
            bartizan_print("a channel has moved: run `bartizan kit` again\n");
            return 1;
        }
        bartizan_enable_interrupt(echo->doorbell, BARTIZAN_EDGE);
    }
    next_tick = bartizan_ticks();
    bartizan_set_timer(next_tick);
    bartizan_enable_interrupt(BARTIZAN_VIRTUAL_TIMER_INTID, BARTIZAN_LEVEL);

    for (;;) {
        bartizan_mask_interrupts();
        if (!has_work) {
            bartizan_sleep();
        }
        bartizan_unmask_interrupts();
        has_work = 0;

        /* Feed it here and not in the handler, which would still run if this loop hung. */
        (void)bartizan_watchdog_feed();
        for (struct echo *echo = echoes; echo->base; echo++) {
            serve(echo);
        }
    }
}
