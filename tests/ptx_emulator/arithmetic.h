// The instructions in which each lane works on its own registers. Approximate functions are exact here, but for tanh.
#pragma once
#include <cfenv>

#include "machine.h"

template <class Function>
Step lanewise(Function function, int rounding = FE_TONEAREST) {
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    auto source = [&](size_t n) { return warp[n < x.size() ? x[n] : SINK]; };
    u64 *result = warp[x[0]], *a = source(1), *b = source(2), *c = source(3), *d = source(4);
    if (rounding != FE_TONEAREST) fesetround(rounding);
    EACH_LANE(lanes) result[lane] = function(a[lane], b[lane], c[lane], d[lane]);
    if (rounding != FE_TONEAREST) fesetround(FE_TONEAREST);
    return DONE;
  };
}

inline bool is_less(Type type, u64 a, u64 b) { return type.kind == Type::SIGNED ? i64(a) < i64(b) : a < b; }
inline __int128 widened(Type type, u64 x) { return type.kind == Type::SIGNED ? __int128(i64(x)) : __int128(x); }

inline u64 bit_field(Type type, u64 a, int start, int length) {
  if (!length) return 0;
  return Type{type.kind, std::min(length, 64)}.extended(widened(type, a) >> std::min(start, 64));
}

inline u64 permuted_bytes(u64 bytes, u64 selectors) {
  u64 result = 0;
  for (int n = 0; n < 4; n++, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= u64(u8(selectors & 8 ? byte >> 7 : byte)) << 8 * n;
  }
  return result;
}

// `a` and `b` come extended by the type. `count` is the second operand as a shift reads it.
using IntegerRule = u64 (*)(Type type, u64 a, u64 b, u64 c, u64 d, u32 count);
#define RULE(name, result) {name, [](Type type, u64 a, u64 b, u64 c, u64 d, u32 count) -> u64 { return result; }}
const std::pair<const char*, IntegerRule> INTEGER_RULES[] = {
    RULE("add", a + b),
    RULE("sub", a - b),
    RULE("mul.lo", a* b),
    RULE("mul.wide", a* b),
    RULE("mul.hi", (unsigned __int128)widened(type, a) * widened(type, b) >> type.bits),
    RULE("mad.lo", a* b + c),
    RULE("mad.wide", a* b + c),
    RULE("div", b ? widened(type, a) / widened(type, b) : -1),
    RULE("rem", b ? widened(type, a) % widened(type, b) : -1),
    RULE("neg", -a),
    RULE("abs", i64(a) < 0 ? -a : a),
    RULE("min", is_less(type, a, b) ? a : b),
    RULE("max", is_less(type, a, b) ? b : a),
    RULE("and", a& b),
    RULE("or", a | b),
    RULE("xor", a ^ b),
    RULE("not", ~a),
    RULE("shl", count < 64 ? a << count : 0),
    RULE("shr", widened(type, a) >> std::min(count, 64u)),
    RULE("shf.l.wrap", (b << 32 | a) << (c & 31) >> 32),
    RULE("shf.r.wrap", (b << 32 | a) >> (c & 31)),
    RULE("bfe", bit_field(type, a, u8(b), u8(c))),
    RULE("bfi", u8(c) < 64 ? b ^ low_bits(a ^ b >> u8(c), u8(d)) << u8(c) : b),
    RULE("popc", __builtin_popcountll(a)),
    RULE("clz", a ? __builtin_clzll(a) - (64 - type.bits) : type.bits),
    RULE("prmt", permuted_bytes(b << 32 | a, c)),
};
#undef RULE

inline double least(double a, double b) { return a != a ? b : b != b || a < b || (a == b && std::signbit(a)) ? a : b; }

using FloatRule = double (*)(Type type, double a, double b, double c);
#define RULE(name, result) {name, [](Type type, double a, double b, double c) -> double { return result; }}
const std::pair<const char*, FloatRule> FLOAT_RULES[] = {
    RULE("add", a + b),
    RULE("sub", a - b),
    RULE("mul", a* b),
    RULE("div", a / b),
    RULE("fma", type.bits == 32 ? fmaf(a, b, c) : fma(a, b, c)),  // the others survive being rounded twice
    RULE("neg", -a),
    RULE("abs", fabs(a)),
    RULE("copysign", copysign(b, a)),
    RULE("min", least(a, b)),
    RULE("max", -least(-a, -b)),
    RULE("min.NaN", a != a || b != b ? NAN : least(a, b)),
    RULE("max.NaN", a != a || b != b ? NAN : -least(-a, -b)),
    RULE("rcp", 1 / a),
    RULE("sqrt", sqrt(a)),
    RULE("rsqrt", 1 / sqrt(a)),
    RULE("ex2", exp2(a)),
    RULE("lg2", log2(a)),
    RULE("sin", sin(a)),
    RULE("cos", cos(a)),
    RULE("tanh", same_bits<double>(same_bits<u64>(tanh(a)) >> 41 << 41)),  // a relative error of up to 2^-11
};
#undef RULE

inline int rounding_of(Words& words) {
  const int modes[] = {FE_TONEAREST, FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return modes[1 + words.choose({"rn", "rz", "rm", "rp"})];
}

inline Step on_integers(Words& words, Type type) {
  std::string name = words.name;
  for (auto word : {"lo", "hi", "wide", "l", "r", "wrap"})
    if (words.take(word)) name = name + "." + word;
  const IntegerRule rule = rule_for(name, INTEGER_RULES);
  const bool is_clamped = words.take("relu");
  if (!rule) return nullptr;
  auto one = [=, part = Type{type.kind, type.bits}](u64 a, u64 b, u64 c, u64 d) {
    const u64 result = rule(part, part.extended(a), part.extended(b), c, d, b);
    return is_clamped && i64(result) < 0 ? 0 : result;
  };
  if (type.count == 1) return lanewise(one);
  return lanewise(
      [=](u64 a, u64 b, u64, u64) { return one(a >> 16, b >> 16, 0, 0) << 16 | low_bits(one(a, b, 0, 0), 16); });
}

inline Step on_floats(Words& words, Type type) {
  const FloatRule rule = rule_for(words.name + (words.take("NaN") ? ".NaN" : ""), FLOAT_RULES);
  const int rounding = type.bits == 16 ? (words.take("rn"), FE_TONEAREST) : rounding_of(words);
  words.choose({"approx", "full"});
  if (!rule) return nullptr;
  auto function = [=](u64 a, u64 b, u64 c, u64) {
    u64 result = 0;
    for (int at = 0; at < type.bits * type.count; at += type.bits)
      result |= type.rounded(rule(type, type.value(a >> at), type.value(b >> at), type.value(c >> at))) << at;
    return result;
  };
  return lanewise(function, rounding);
}

inline Step comparison(Words& words, Type type) {
  enum { LESS = 1, EQUAL = 2, MORE = 4, UNORDERED = 8 };
  // Each is at the place of the set of orders that satisfy it.
  const int orders =
      1 + words.one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  auto order = [=](u64 a, u64 b) {
    if (!type.is_float())
      return a = type.extended(a), b = type.extended(b), a == b ? EQUAL : is_less(type, a, b) ? LESS : MORE;
    const double x = type.value(a), y = type.value(b);
    return x < y ? LESS : x == y ? EQUAL : x > y ? MORE : UNORDERED;
  };
  const bool joins = words.take("or");
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    require(x.size() == size_t(2 + type.count + joins), "is unknown");
    EACH_LANE(lanes)
      for (int n = 0; n < type.count; n++) {
        const u64 a = warp[x[type.count]][lane], b = warp[x[type.count + 1]][lane];
        warp[x[n]][lane] = (orders & order(a >> 16 * n, b >> 16 * n)) || (joins && warp[x.back()][lane] & 1);
      }
    return DONE;
  };
}

inline Step conversion(Words& words, Type to) {
  Type from = words.type();
  from.flushes = to.flushes;
  if (!to.is_float() && !from.is_float())
    return lanewise([=](u64 a, u64, u64, u64) { return to.extended(from.extended(a)); });
  if (to.kind == Type::TFLOAT) {
    words.need({"rna"});
    return lanewise(
        [=](u64 a, u64, u64, u64) { return (std::isnan(from.value(a)) ? 0x7fffffff : a + 0x1000) & ~0x1fff; });
  }
  double (*const wholes[])(double) = {[](double x) { return x; }, rint, trunc, floor, ceil};
  const auto whole = wholes[1 + words.choose({"rni", "rzi", "rmi", "rpi"})];
  if (!to.is_float())
    return lanewise([=](u64 a, u64, u64, u64) -> u64 {
      const double x = whole(from.value(a));
      const __int128 end = __int128(1) << (to.bits - (to.kind == Type::SIGNED)),
                     start = to.kind == Type::SIGNED ? -end : 0;
      if (x != x) return from.bits == 64 || to.bits == 64 ? to.extended(u64(1) << (to.bits - 1)) : 0;
      return x >= end ? end - 1 : x <= start ? start : __int128(x);
    });
  const int rounding = to.bits == 16 ? (words.take("rn"), FE_TONEAREST) : rounding_of(words);
  const bool saturates = words.take("sat");
  auto one = [=](u64 a) {
    const __int128 integer = widened(from, from.extended(a));
    const double x = from.is_float() ? whole(from.value(a)) : to.bits == 32 ? float(integer) : double(integer);
    return to.rounded(saturates ? (x > 0 ? least(x, 1) : 0) : x);
  };
  return lanewise([=](u64 a, u64 b, u64, u64) { return to.count == 2 ? one(a) << 16 | one(b) : one(a); }, rounding);
}

// Either side may be a vector, whose first element is the lowest.
inline Step move(Type type, int results) {
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    const int sources = x.size() - results, bits = type.bits * type.count, taken = bits / sources,
              given = bits / results;
    EACH_LANE(lanes) {
      u64 whole = 0;
      for (int n = 0; n < sources; n++) whole |= low_bits(warp[x[results + n]][lane], taken) << n * taken;
      for (int n = 0; n < results; n++) warp[x[n]][lane] = low_bits(whole >> n * given, given);
    }
    return DONE;
  };
}

inline Step arithmetic(Words& words, int results) {
  Type type = words.type();
  type.flushes = words.take("ftz");
  if (words.name == "mov") return move(type, results);
  if (words.name == "selp") return lanewise([](u64 a, u64 b, u64 c, u64) { return c & 1 ? a : b; });
  if (words.name == "setp") return comparison(words, type);
  if (words.name == "cvt") return conversion(words, type);
  return type.is_float() ? on_floats(words, type) : on_integers(words, type);
}
