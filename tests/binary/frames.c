// Functions of many shapes. Only those whose names start with `pointer` call through one, and only
// those that start with `variable` have a frame of variable size.
#include <stdarg.h>
#define F __attribute__((noinline, used))
struct big { int part[9]; };
volatile int port;
int (*volatile hook)(int);
F void use(void *p) { __asm__ volatile("" : : "r"(p) : "memory"); }
F int other(int n) { return port + n; }
F int many(int a, int b, int c, int d, int e, int f, int g, int h, int i, int j) {
  return port + a + b + c + d + e + f + g + h + i + j;
}
F __attribute__((noreturn, cold)) void fail(int n) { for (;;) port = n; }
F __attribute__((cold)) void warn(void) { port = 9; }
F int leaf(int n) { volatile char b[100]; b[n] = 1; return b[port]; }
#define FRAME(size) F int frame_##size(int n) { char b[size]; use(b); return other(n) + n; }
FRAME(40) FRAME(600) FRAME(2100) FRAME(4000) FRAME(12000) FRAME(70000) FRAME(300000)
F int late(int n) { if (!n) return 0; char b[600]; use(b); return leaf(n) * n; }
F int tail(int n) { use(0); return late(n + 1); }
F int either(int n) { return n > 3 ? late(n) : leaf(n); }
F int aligned(int n) { _Alignas(64) char b[100]; use(b); return n + b[1]; }
F int variable_array(int n) { char b[n]; use(b); return b[1]; }
F int variable_aligned(int n) { _Alignas(32) char b[n]; use(b); return b[1]; }
F int variable_in_loop(int n) {
  for (int i = 1; i < n; i++) { char b[i * 16]; use(b); }
  return n;
}
F int variable_piling(int n) { while (n--) use(__builtin_alloca(32)); return port; }
F int varying(int n, ...) {
  va_list list;
  va_start(list, n);
  while (port) n += other(va_arg(list, int));
  va_end(list);
  return n;
}
F struct big make(int n) { struct big b; for (int i = 0; i < 9; i++) b.part[i] = port + n; return b; }
F int makes(int n) { while (port) n += make(n).part[port]; return varying(n, 1, 2, 3, 4, 5, 6); }
F int spills(int n) {
  for (int i = 0; i < n; i++) {
    if (port == 3) fail(i);
    if (port == 4) { warn(); port = many(i, n, i, n, i, n, i, n, i, n); warn(); }
    n += many(n, 1, 2, 3, 4, 5, 6, 7, 8, i);
  }
  return n;
}
#define CASES(n) \
  case n: x = other(x + n); break; case n + 1: x ^= port; case n + 2: x = leaf(x) + 2; break; \
  case n + 3: return frame_40(x); case n + 4: port = x; break; case n + 5: fail(x);
F int cases(int x) { switch (port) { CASES(0) } return x; }
F int machine(int x) {
  for (int state = 2; state < 99; state = port) {
    switch (state) { CASES(1) CASES(7) CASES(13) case 19: switch (x) { CASES(30) } }
  }
  return x;
}
F int bare_cases(int x) {
  switch (x & 7) {
    case 0: return port; case 1: port = 4; case 2: port = x; break; case 3: return port * 3;
    case 4: return port + port; case 5: port = port; break; case 6: return port | 9;
    case 7: return other(x);
  }
  return 1;
}
F int threaded(int x) {
  static const void *const steps[] = {&&one, &&two, &&end};
  goto *steps[port];
one: x = other(x); goto *steps[port];
two: x = leaf(x); goto *steps[port];
end: return x;
}
#define FOUR(n) other(n); port = n; other(n + 1); other(n + 2); port = 2; other(n + 3);
F void repeats(void) { FOUR(1) if (port) { FOUR(5) } FOUR(9) }
F void repeats_too(void) { FOUR(1) use(0); FOUR(9) leaf(1); }
F int pointer_call(int n) { return hook(n) + n; }
F int pointer_tail(int n, int (*to)(int)) { return to(n + 1); }
F int pointer_table(int n) {
  static int (*const table[])(int) = {late, tail, leaf};
  return table[port](n);
}
F int pointer_changed(int n) { int (*to)(int) = leaf; use(&to); return to(n) + 1; }
F int pointer_by_case(int n, int (*to)(int)) {
  switch (n) { case 0: port = 1; case 1: to = hook; break; case 2: port = 5; case 3: port = 2;
    case 4: port = 7; break; case 5: to = leaf; }
  return to(n) + 1;
}
F int again(int n) { return n > 1 ? again(n - 1) * port + again(n - 2) : n; }
