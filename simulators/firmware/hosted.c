/* The link and the board for a process on the computer. It counts nothing. */
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "board.h"
#include "harness.h"

void link_open(void)
{
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
}

size_t link_read(void *data, size_t size) { return fread(data, 1, size, stdin); }

size_t link_write(const void *data, size_t size)
{
    size_t moved = fwrite(data, 1, size, stdout);
    return fflush(stdout) ? 0 : moved;
}

void link_exit(void) { _Exit(0); }

uint64_t board_counter(void) { return 0; }

int main(void) { harness_main(); }
