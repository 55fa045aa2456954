/* The link over semihosting, whose calls are the same on every architecture that has it. */
#include "board.h"
#include "harness.h"

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT_EXTENDED = 0x20 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, APPLICATION_EXIT = 0x20026 };

static uintptr_t request_file, reply_file;

static uintptr_t open_file(const char *name, uintptr_t mode)
{
    uintptr_t block[3] = {(uintptr_t)name, mode, 0};
    while (((const volatile char *)name)[block[2]]) block[2]++;
    return (uintptr_t)board_semihost(SYS_OPEN, block);
}

static size_t transfer(uintptr_t operation, uintptr_t file, const void *data, size_t size)
{
    const uintptr_t block[3] = {file, (uintptr_t)data, size};
    size_t left = (size_t)board_semihost(operation, block);
    return left < size ? size - left : 0;
}

void link_open(void)
{
    /* This name stands for the emulator's own standard input and output. */
    request_file = open_file(":tt", READ_BINARY);
    reply_file = open_file(":tt", WRITE_BINARY);
}

size_t link_read(void *data, size_t size) { return transfer(SYS_READ, request_file, data, size); }

size_t link_write(const void *data, size_t size)
{
    return transfer(SYS_WRITE, reply_file, data, size);
}

void link_exit(void)
{
    const uintptr_t block[2] = {APPLICATION_EXIT, 0};
    for (;;) board_semihost(SYS_EXIT_EXTENDED, block);
}
