// PTX's types. A register has 64 bits whatever its type, and whoever reads it ignores those that the type lacks.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

template <class To, class From>
To same_bits(From from) {
  To to;
  return memcpy(&to, &from, sizeof to), to;
}

inline u64 low_bits(u64 x, int count) { return count >= 64 ? x : x & ((u64(1) << count) - 1); }

struct Type {
  enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT, TFLOAT } kind;
  int bits, count = 1;  // as in f16x2
  bool flushes = false;

  bool is_float() const { return kind >= FLOAT; }
  int bytes() const { return bits * count / 8; }
  u64 extended(u64 x) const {
    return kind == SIGNED ? i64(x << (64 - bits)) >> (64 - bits) : low_bits(x, bits * count);
  }

  double value(u64 x) const {
    if (bits == 64) return same_bits<double>(x);
    if (bits == 16 && kind == FLOAT) {
      if ((x & 0x7c00) == 0x7c00) return x & 0x3ff ? NAN : x & 0x8000 ? -INFINITY : INFINITY;
      return same_bits<float>(u32((x & 0x8000) << 16 | (x & 0x7fff) << 13)) * 0x1p112;
    }
    return same_bits<float>(flushed(kind == BFLOAT ? x << 16 : kind == TFLOAT ? x & ~0x1fff : x));
  }

  // Float32 follows the processor's rounding mode. A half goes to the nearest.
  u64 rounded(double x) const {
    if (bits == 64) return same_bits<u64>(x);
    if (x != x) return low_bits(-1, bits - 1);
    if (bits == 32) return flushed(same_bits<u32>(float(x)));
    const int fraction = kind == BFLOAT ? 7 : 10, least = kind == BFLOAT ? -126 : -14;
    int exponent = int(same_bits<u64>(x) >> 52 & 0x7ff) - 1023;
    if (exponent < least) exponent = least;
    if (exponent > 1 - least) return std::signbit(x) << 15 | (0x7fff >> fraction << fraction);
    const u64 units = std::rint(std::fabs(x) * same_bits<double>(u64(1023 + fraction - exponent) << 52));
    return std::signbit(x) << 15 | ((u64(exponent - least) << fraction) + units);  // which may carry into infinity
  }

 private:
  u32 flushed(u32 x) const { return flushes && !(x & 0x7f800000) ? x & 0x80000000 : x; }
};
