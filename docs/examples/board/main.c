/* The least firmware that serves a model to mcuflow: an STM32F405 on its 16 MHz reset clock, with
 * USART1 on PA9 and PA10 at 115200 baud. Yours needs only the two functions and the loop. */
#include <string.h>

#include "model.h"
#include "model_link.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define UART_STATUS REGISTER(0x40011000)
#define UART_DATA REGISTER(0x40011004)

static uint8_t arena[MODEL_ARENA_BYTES] MODEL_IN_ARENA;
static uint8_t state[MODEL_STATE_BYTES + 1] MODEL_IN_ARENA; /* never empty */

static void read_bytes(uint8_t *bytes, size_t count)
{
    while (count-- > 0) {
        while (!(UART_STATUS & 1u << 5)) {}
        *bytes++ = (uint8_t)UART_DATA;
    }
}

static void write_bytes(const uint8_t *bytes, size_t count)
{
    while (count-- > 0) {
        while (!(UART_STATUS & 1u << 7)) {}
        UART_DATA = *bytes++;
    }
}

static void start_uart(void)
{
    REGISTER(0x40023830) |= 1u;          /* the clock of port A */
    REGISTER(0x40023844) |= 1u << 4;     /* the clock of USART1 */
    REGISTER(0x40020000) |= 0xAu << 18;  /* PA9 and PA10 in their alternate function, */
    REGISTER(0x40020024) |= 0x77u << 4;  /* which is number 7 */
    REGISTER(0x40011008) = 16000000 / 115200;
    REGISTER(0x4001100C) = 1u << 13 | 3u << 2; /* on, to send and to receive */
}

extern char bss_start[], bss_end[], stack_top[];

void reset(void)
{
    REGISTER(0xE000ED88) |= 0xFu << 20; /* the FPU */
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    start_uart();
    for (;;) {
        model_link_serve(arena, state, read_bytes, write_bytes);
    }
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*reset)(void);
} vectors = {stack_top, reset};
