/*
 * One end of a Bartizan channel: a byte stream each way through shared memory, and a doorbell.
 *
 * For AArch64 with GCC or Clang, as C99 or C++. It needs no C library. Nothing here waits: after a
 * short read or write, sleep until the channel's interrupt. One thread may read while another
 * writes. Whatever the other end does, no access leaves the channel's memory.
 */

#ifndef BARTIZAN_CHANNEL_H
#define BARTIZAN_CHANNEL_H

#include <stddef.h>
#include <stdint.h>

#define BARTIZAN_CHANNEL_MAGIC 0x4E484342u /* "BCHN" */
#define BARTIZAN_CHANNEL_VERSION 1u
#define BARTIZAN_CHANNEL_RING_CALL 0xC6000005u

/* The first page of a half. Its ring follows. */
struct bartizan_half {
    uint32_t magic;
    uint32_t version;
    uint32_t capacity; /* the size of the ring, a power of two */
    uint32_t reserved_1[13];
    uint32_t written; /* bytes that this end has put in its ring, modulo 2^32 */
    uint32_t read;    /* bytes that this end has taken from the other's */
    uint32_t reserved_2[1006];
};

struct bartizan_channel {
    struct bartizan_half *own;
    const struct bartizan_half *peer;
    uint32_t capacity;
    uint32_t index;
};

/*
 * Opens the channel whose two halves are mapped at `memory`, write-back and inner-shareable, and
 * carries on from its counters. Returns 0, or -1 if there is no channel of this version.
 */
static inline int bartizan_channel_open(struct bartizan_channel *channel, void *memory,
                                        uint32_t index)
{
    struct bartizan_half *own = (struct bartizan_half *)memory;
    const uint32_t capacity = own->capacity;

    if (own->magic != BARTIZAN_CHANNEL_MAGIC || own->version != BARTIZAN_CHANNEL_VERSION ||
        capacity < sizeof *own || (capacity & (capacity - 1)) != 0) {
        return -1;
    }
    channel->own = own;
    channel->peer = own + 1 + capacity / sizeof *own;
    channel->capacity = capacity;
    channel->index = index;
    return 0;
}

/*
 * Raises the other end's doorbell, as reading and writing do by themselves. Returns 0, or a
 * negative number if the channel was opened with an index that is not this domain's.
 */
static inline int bartizan_channel_ring(const struct bartizan_channel *channel)
{
    int result = 0;

    __asm__ __volatile__("mov w0, %w1; mov w1, %w2; hvc #0; mov %w0, w0"
                         : "=r"(result)
                         : "r"(BARTIZAN_CHANNEL_RING_CALL), "r"(channel->index)
                         : "x0", "x1", "x2", "x3", "memory");
    return result;
}

/* Takes up to `size` bytes, and returns how many it took. */
static inline size_t bartizan_channel_read(struct bartizan_channel *channel, void *buffer,
                                           size_t size)
{
    const volatile uint8_t *ring = (const volatile uint8_t *)(channel->peer + 1);
    const uint32_t written = __atomic_load_n(&channel->peer->written, __ATOMIC_ACQUIRE);
    const uint32_t start = channel->own->read;
    /* Counters that make no sense are mended by the reader, who skips to the writer's. */
    uint32_t position = written - start > channel->capacity ? written : start;
    size_t length = 0;

    while (length < size && position != written) {
        ((uint8_t *)buffer)[length++] = ring[position++ & (channel->capacity - 1)];
    }
    if (position != start) {
        __atomic_store_n(&channel->own->read, position, __ATOMIC_RELEASE);
        (void)bartizan_channel_ring(channel);
    }
    return length;
}

/* Sends up to `size` bytes, and returns how many it sent. */
static inline size_t bartizan_channel_write(struct bartizan_channel *channel, const void *bytes,
                                            size_t size)
{
    volatile uint8_t *ring = (volatile uint8_t *)(channel->own + 1);
    const uint32_t taken = __atomic_load_n(&channel->peer->read, __ATOMIC_ACQUIRE);
    uint32_t position = channel->own->written;
    size_t length = 0;

    while (length < size && position - taken < channel->capacity) {
        ring[position++ & (channel->capacity - 1)] = ((const uint8_t *)bytes)[length++];
    }
    if (length > 0) {
        __atomic_store_n(&channel->own->written, position, __ATOMIC_RELEASE);
        (void)bartizan_channel_ring(channel);
    }
    return length;
}

#endif
