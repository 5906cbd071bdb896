// Vectors of LANES elements, and the ops that are exact. A boolean is an int32 lane of all zeros or all ones.
// No header is included, so that any GCC or Clang builds this quickly.
#ifdef __FAST_MATH__
#error "-ffast-math changes the results of these kernels"
#endif
#define INLINE static inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define FOUR _Pragma("GCC unroll 4")
#define UNROLL _Pragma("GCC unroll 16")  // -O2 would otherwise keep accumulators in memory

#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#elif !defined(LANES) && defined(__AVX2__)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

typedef int i32;
typedef long long i64;
#define VECTOR(V, T)                                                                  \
  typedef T V __attribute__((vector_size(LANES * sizeof(T))));                        \
  typedef T V##_loose __attribute__((vector_size(LANES * sizeof(T)), aligned(1)));    \
  INLINE V splat(T x) { return x - V{}; } /* x - 0 folds away; x + 0 may not */       \
  INLINE V read(const T* p) { return *(const V##_loose*)p; }                          \
  INLINE void write(T* p, V x) { *(V##_loose*)p = x; }
VECTOR(vf, float)
VECTOR(vd, double)
VECTOR(vi, i32)
VECTOR(vl, i64)
typedef unsigned vu __attribute__((vector_size(LANES * 4)));

template <class To, class From> INLINE To as(From x) { return __builtin_convertvector(x, To); }
#ifndef __OPTIMIZE__  // GCC 12 would crash on it with AVX-512
template <> inline vd as<vd>(vi x) { return as<vd>(as<vl>(x)); }
#endif
template <class To, class From> INLINE To bits(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 blocks_of(i64 size, i64 block) { return (size + block - 1) / block; }
constexpr int padded(int count) { return (count + LANES - 1) / LANES * LANES; }

INLINE vi lane_numbers() {
  vi x;
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = lane;
  return x;
}

// Lanes of `a` and then `b`, by number.
template <class V> INLINE V mixed(V a, V b, vi numbers) {
#ifdef __clang__
  V x;
  UNROLL for (int n = 0; n < LANES; n++) x[n] = numbers[n] < LANES ? a[numbers[n]] : b[numbers[n] - LANES];
  return x;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

// GCC compares a vector wider than a register lane by lane, so 64-bit ones are compared in halves.
typedef double half_vd __attribute__((vector_size(LANES * 4)));
typedef i64 half_vl __attribute__((vector_size(LANES * 4)));
template <class Half> struct Halves { Half low, high; };
#define WIDE_COMPARISON(name, sign, V)                                                        \
  INLINE vi name(V a, V b) {                                                                  \
    auto x = bits<Halves<half_##V>>(a), y = bits<Halves<half_##V>>(b);                        \
    return as<vi>(bits<vl>(Halves<half_vl>{(half_vl)(x.low sign y.low), (half_vl)(x.high sign y.high)})); \
  }
#define COMPARISON(name, sign)                       \
  INLINE vi name(vf a, vf b) { return a sign b; }    \
  INLINE vi name(vi a, vi b) { return a sign b; }    \
  WIDE_COMPARISON(name, sign, vd) WIDE_COMPARISON(name, sign, vl)
COMPARISON(lt, <)
COMPARISON(le, <=)
COMPARISON(eq, ==)
COMPARISON(ne, !=)

INLINE vf where(vi mask, vf a, vf b) { return mask < 0 ? a : b; }
INLINE vi where(vi mask, vi a, vi b) { return mask < 0 ? a : b; }
INLINE vl where(vi mask, vl a, vl b) { return (as<vl>(mask) & a) | (~as<vl>(mask) & b); }
INLINE vd where(vi mask, vd a, vd b) { return (vd)where(mask, (vl)a, (vl)b); }

// One instruction each, but a NaN in `a` is lost. Beside a constant, GCC would compare and blend instead.
#if (defined(__AVX512F__) && LANES == 16) || (defined(__AVX2__) && LANES == 8)
INLINE vf larger(vf a, vf b) {
  vf x;
  asm("vmaxps %2, %1, %0" : "=v"(x) : "v"(a), "v"(b));
  return x;
}
INLINE vf smaller(vf a, vf b) {
  vf x;
  asm("vminps %2, %1, %0" : "=v"(x) : "v"(a), "v"(b));
  return x;
}
#else
INLINE vf larger(vf a, vf b) { return a > b ? a : b; }
INLINE vf smaller(vf a, vf b) { return a < b ? a : b; }
#endif
INLINE vi larger(vi a, vi b) { return a > b ? a : b; }
INLINE vi smaller(vi a, vi b) { return a < b ? a : b; }
template <class V> INLINE V larger(V a, V b) { return where(lt(b, a), a, b); }
template <class V> INLINE V smaller(V a, V b) { return where(lt(a, b), a, b); }
template <class V> INLINE V maximum(V a, V b) { return where(ne(a, a), a, larger(a, b)); }
template <class V> INLINE V minimum(V a, V b) { return where(ne(a, a), a, smaller(a, b)); }
template <class V> INLINE V sum(V a, V b) { return a + b; }

INLINE vf abs(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vd abs(vd x) { return (vd)((vl)x & 0x7fffffffffffffff); }
template <class V> INLINE V abs(V x) { return larger(x, -x); }
template <class V> INLINE V sign(V x) { return as<V>(lt(x, V{}) - lt(V{}, x)); }
INLINE vf with_sign_of(vf from, vf x) { return (vf)((vu)abs(x) | ((vu)from & 0x80000000u)); }

// Signed as in Python. Division by 0 is reported by a check of its own; here nothing may trap.
template <class V> INLINE V truncated(V a, V b) {
  vi special = eq(b, V{}) | eq(b, V{} - 1);
  return where(special, a * b, a / where(special, V{} + 1, b));
}
template <class V> INLINE V floordiv(V a, V b) {
  V quotient = truncated(a, b), rest = a - quotient * b;
  return quotient + as<V>(ne(rest, V{}) & lt(rest ^ b, V{}));
}
template <class V> INLINE V mod(V a, V b) { return a - floordiv(a, b) * b; }
INLINE vl shift_left(vl a, vl n) { return where(eq(n & 63, n), a << (n & 63), vl{}); }
INLINE vl shift_right(vl a, vl n) { return a >> where(eq(n & 63, n), n, vl{} + 63); }

template <class V> INLINE V mingle(V a, V b) { return as<V>(as<vu>(a) * as<vu>(b) >> 2); }
template <class V> INLINE V scramble(V seed) {
  vu x = as<vu>(seed) * 0x7feb352du;
  return as<V>((x ^ x >> 15) * 0x846ca68bu >> 2);
}

// Only what asks for it is fused, so that every kernel rounds a recomputed score alike.
INLINE vd fma(vd a, vd b, vd c) { return a * b + c; }
INLINE vf fma(vf a, vf b, vf c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(__AVX512F__) && LANES == 16
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif defined(__FMA__) && LANES == 8
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif defined(__aarch64__) && LANES == 4
  asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
#else
  return a * b + c;
#endif
}

// Folds the lanes into one number.
template <class V, class Join> INLINE auto across(V x, Join join) {
  UNROLL for (int width = LANES / 2; width; width /= 2) {
    V turned;
    UNROLL for (int lane = 0; lane < LANES; lane++) turned[lane] = x[lane ^ width];
    x = join(x, turned);
  }
  return x[0];
}
