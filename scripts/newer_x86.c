// Preloaded, this lends VNNI, AVX-VNNI and AVX-512 BF16 to a processor that has only plain AVX-512. CPUID claims them,
// and each such instruction traps and is computed here. The program's own machine code runs, thousands of times slower.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <math.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

typedef union {
  uint8_t u8[64];
  int8_t i8[64];
  uint16_t u16[32];
  uint32_t u32[16];
  float f32[16];
} Vector;

// The parts of an XSAVE area that hold vector registers, and their sizes and places.
enum { XMM = 1, YMM_HIGH = 2, ZMM_HIGH = 6, ZMM_16_TO_31 = 7, PARTS };
enum { LIVE_PARTS_AT = 512 };
static unsigned part_size[PARTS] = {[XMM] = 256}, part_at[PARTS] = {[XMM] = 160};

static uint8_t *part(mcontext_t *state, int which) {
  uint8_t *area = (uint8_t *)state->fpregs;
  // A part that is all zeros is marked so, and not written.
  if (!(area[LIVE_PARTS_AT] >> which & 1)) memset(area + part_at[which], 0, part_size[which]);
  area[LIVE_PARTS_AT] |= 1 << which;
  return area + part_at[which];
}

static void move(uint8_t *saved, uint8_t *own, int bytes, bool store) {
  memcpy(store ? saved : own, store ? own : saved, bytes);
}

static void move_register(mcontext_t *state, int index, Vector *vector, bool store) {
  if (index >= 16) {
    move(part(state, ZMM_16_TO_31) + 64 * (index - 16), vector->u8, 64, store);
  } else {
    move(part(state, XMM) + 16 * index, vector->u8, 16, store);
    move(part(state, YMM_HIGH) + 16 * index, vector->u8 + 16, 16, store);
    move(part(state, ZMM_HIGH) + 32 * index, vector->u8 + 32, 32, store);
  }
}

static greg_t integer_register(mcontext_t *state, int index) {
  static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  return state->gregs[places[index]];
}

// Reads the address that follows a ModRM byte. EVEX counts a short displacement in `unit`s.
static const void *address(mcontext_t *state, const uint8_t **code, int modrm, int x, int b, int unit) {
  int mode = modrm >> 6, base = modrm & 7;
  greg_t sum = 0;
  if (base == 4) {
    int sib = *(*code)++, index = x << 3 | (sib >> 3 & 7);
    if (index != 4) sum = integer_register(state, index) << (sib >> 6);
    base = sib & 7;
  }
  bool baseless = mode == 0 && base == 5;
  if (mode == 1) sum += unit * (int8_t)*(*code)++;
  if (mode == 2 || baseless) {
    int32_t displacement;
    memcpy(&displacement, *code, 4);
    *code += 4;
    sum += displacement;
  }
  if (!baseless) return (void *)(sum + integer_register(state, b << 3 | base));
  return (void *)(sum + ((modrm & 7) == 5 ? (greg_t)*code : 0));
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float widened(uint16_t bf16) { return flushed(((Vector){.u32 = {(uint32_t)bf16 << 16}}).f32[0]); }

static void vpdpbusd(Vector *sum, const Vector *a, const Vector *b) {
  for (int byte = 0; byte < 64; byte++) sum->u32[byte / 4] += a->u8[byte] * b->i8[byte];
}

static void vpdpwssd(Vector *sum, const Vector *a, const Vector *b) {
  for (int half = 0; half < 32; half++) sum->u32[half / 2] += (int16_t)a->u16[half] * (int16_t)b->u16[half];
}

static void vdpbf16ps(Vector *sum, const Vector *a, const Vector *b) {
  for (int half = 31; half >= 0; half--) {
    float *lane = &sum->f32[half / 2];
    *lane = flushed(fmaf(widened(a->u16[half]), widened(b->u16[half]), flushed(*lane)));
  }
}

// Runs the next instruction, if it is one of those three and has no mask.
static bool emulate(mcontext_t *state) {
  enum { VEX = 0xc4, EVEX = 0x62, MAP_0F38 = 2, PREFIX_66 = 1, PREFIX_F3 = 2 };
  const uint8_t *code = (uint8_t *)state->gregs[REG_RIP];
  bool evex = code[0] == EVEX;
  if (!(evex || code[0] == VEX) || (code[1] & (evex ? 15 : 31)) != MAP_0F38 || code[2] >> 7) return false;
  if (evex && code[3] & 0x87) return false;
  int opcode = code[3 + evex], modrm = code[4 + evex], prefix = code[2] & 3;
  bool bytes = opcode == 0x50 && prefix == PREFIX_66, pairs = evex && opcode == 0x52 && prefix == PREFIX_F3;
  bool words = opcode == 0x52 && prefix == PREFIX_66;
  if (!bytes && !words && !pairs) return false;

  int x = ~code[1] >> 6 & 1, b = ~code[1] >> 5 & 1, length = 16 << (evex ? code[3] >> 5 & 3 : code[2] >> 2 & 1);
  int target = (evex ? ~code[1] & 16 : 0) | (~code[1] >> 4 & 8) | (modrm >> 3 & 7);
  int source = (evex ? ~code[3] << 1 & 16 : 0) | (~code[2] >> 3 & 15);
  int stored = evex && code[3] & 16 ? 4 : length;
  code += 5 + evex;

  Vector sum, first, second = {0};
  move_register(state, target, &sum, false);
  move_register(state, source, &first, false);
  if (modrm >> 6 == 3) {
    move_register(state, (evex & x) << 4 | b << 3 | (modrm & 7), &second, false);
  } else {
    const void *from = address(state, &code, modrm, x, b, evex ? stored : 1);
    for (int at = 0; at < length; at += stored) memcpy(second.u8 + at, from, stored);
  }
  (bytes ? vpdpbusd : words ? vpdpwssd : vdpbf16ps)(&sum, &first, &second);
  memset(sum.u8 + length, 0, sizeof sum - length);
  move_register(state, target, &sum, true);
  state->gregs[REG_RIP] = (greg_t)code;
  return true;
}

static long allow_cpuid(bool allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, (long)allowed); }

static bool answer_cpuid(mcontext_t *state) {
  greg_t *registers = state->gregs;
  if (memcmp((void *)registers[REG_RIP], "\x0f\xa2", 2)) return false;
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) a = a ? a : 1, c |= bit_AVX512VNNI;
  if (leaf == 7 && subleaf == 1) a |= bit_AVXVNNI | bit_AVX512BF16;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
  return true;
}

static void trap(int number, siginfo_t *info, void *context) {
  (void)info;
  mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
  bool (*run)(mcontext_t *) = number == SIGILL ? emulate : answer_cpuid;
  // Any other fault repeats itself, and ends the program.
  if (!run(state)) signal(number, SIG_DFL);
  // These instructions come in runs, and a trap is dear.
  while (run(state)) continue;
}

__attribute__((constructor)) static void install(void) {
  unsigned unused;
  for (int which = YMM_HIGH; which < PARTS; which++) {
    __cpuid_count(13, which, part_size[which], part_at[which], unused, unused);
  }
  struct sigaction action = {.sa_sigaction = trap, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
  sigaction(SIGSEGV, &action, NULL);
  if (!part_size[ZMM_16_TO_31] || allow_cpuid(false)) {
    fputs("lending instructions needs a processor with AVX-512 on which CPUID can be made to fault\n", stderr);
    exit(1);
  }
}
