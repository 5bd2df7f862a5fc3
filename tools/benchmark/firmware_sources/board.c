/* Start-up, a timer, and output through semihosting. */
#include <string.h>

#include "firmware.h"

enum { WRITE_STRING = 0x04, EXIT = 0x18, SUCCESS = 0x20026, FAILURE = 0x20023 };

extern char data_start[], data_end[], data_image[], bss_start[], bss_end[], stack_top[];
int main(void);

#ifdef __riscv
/* The host knows a request by these three instructions, which must be whole and in one page. */
static void ask_host(int operation, uintptr_t argument) {
  register int a0 __asm__("a0") = operation;
  register uintptr_t a1 __asm__("a1") = argument;
  __asm__ volatile(".balign 16; .option push; .option norvc\n"
                   "slli zero, zero, 31; ebreak; srai zero, zero, 7; .option pop"
                   : "+r"(a0) : "r"(a1) : "memory");
}

uint32_t board_instructions(void) {
  uint32_t count;
  __asm__ volatile("rdinstret %0" : "=r"(count));
  return count;
}

static void start_timer(void) {}
#else
/* The timer counts down at 25 MHz, and QEMU runs an instruction each nanosecond. */
enum { CONTROL, VALUE, RELOAD, INSTRUCTIONS_A_TICK = 40 };
static volatile uint32_t *const timer = (volatile uint32_t *)0x40000000;

static void ask_host(int operation, uintptr_t argument) {
  register int r0 __asm__("r0") = operation;
  register uintptr_t r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

uint32_t board_instructions(void) { return ~timer[VALUE] * INSTRUCTIONS_A_TICK; }

static void start_timer(void) {
  timer[RELOAD] = timer[VALUE] = UINT32_MAX;
  timer[CONTROL] = 1;
}
#endif

void board_print(const char *text) { ask_host(WRITE_STRING, (uintptr_t)text); }

void board_print_number(uint32_t number) {
  char digits[11] = "", *first = digits + 10;
  do *--first = '0' + number % 10;
  while (number /= 10);
  board_print(first);
}

void board_exit(int status) {
  if (status) {
    board_print("failed with status or line ");
    board_print_number(status);
    board_print("\n");
  }
  for (;;) ask_host(EXIT, status ? FAILURE : SUCCESS);
}

void reset(void) {
  memcpy(data_start, data_image, data_end - data_start);
  memset(bss_start, 0, bss_end - bss_start);
  start_timer();
  board_exit(main());
}

#ifdef __riscv
__attribute__((naked, section(".start"))) void start(void) {
  __asm__("la sp, stack_top; j %0" : : "i"(reset));
}
#else
static void fault(void) { board_exit(1); }

__attribute__((used, section(".vectors"))) static const void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault,
};
#endif
