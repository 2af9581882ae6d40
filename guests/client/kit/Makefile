# Builds guest.elf from each C and assembly file here. `bartizan kit` never replaces this file.

CROSS_COMPILE ?= aarch64-linux-gnu-
CFLAGS ?= -O2 -g -Wall -Wextra

SOURCES := $(wildcard *.c *.S)
FREESTANDING := -ffreestanding -fno-pie -fno-stack-protector -mno-outline-atomics -nostdlib -static -no-pie

guest.elf: $(SOURCES) $(wildcard *.h include/*.h) link.ld
	$(CROSS_COMPILE)gcc $(CFLAGS) $(FREESTANDING) -Iinclude -Wl,--build-id=none -T link.ld $(SOURCES) -lgcc -o $@
