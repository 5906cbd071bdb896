// The one matrix product: sum over t of a[line * A_LINE + t * A_STEP] * b[t][:]. `a` is only ever broadcast, so it
// needs no packing. Results go to done(line, at, vectors) straight from their registers, one vector of each line.

// Accumulators take 24 of 32 registers, or 12 of AVX2's 16.
constexpr int PANEL = LANES == 8 ? 2 : 4;

// One register of T. A vector of LANES doubles would take two.
template <class T> struct Register {
  static constexpr int COUNT = LANES * 4 / sizeof(T);
  typedef T Value __attribute__((vector_size(LANES * 4)));
  typedef T Loose __attribute__((vector_size(LANES * 4), aligned(1)));
  typedef Value Sum;
  INLINE Value at(const T* p) { return *(const Loose*)p; }
};
INLINE half_vd fma(half_vd a, half_vd b, half_vd c) { return a * b + c; }

#ifdef BFLOAT16_DOT
template <> struct Register<i32> {
  static constexpr int COUNT = LANES;
  typedef vi Value;
  typedef vf Sum;
  INLINE vi at(const i32* p) { return read(p); }
};
INLINE vf fma(vi a, vi b, vf c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}
#endif

enum Keep { NOTHING, ALL, SCALED, BY_LINE };  // what becomes of the old `to`; the last two multiply it by keep[]

template <int PITCH, Keep KEEP, class T> struct Into {
  T* to;
  const T* keep;
  typedef Register<T> R;
  template <int LINES> __attribute__((always_inline)) void operator()(int line, int at, typename R::Value (&results)[LINES]) const {
    typename R::Value factor;
    if constexpr (KEEP == SCALED) factor = R::at(keep + at);
    UNROLL for (int i = 0; i < LINES; i++) {
      T* place = to + (line + i) * PITCH + at;
      if constexpr (KEEP == BY_LINE) factor = keep[line + i] - typename R::Value{};
      if constexpr (KEEP == SCALED || KEEP == BY_LINE) results[i] = fma(R::at(place), factor, results[i]);
      if constexpr (KEEP == ALL) results[i] += R::at(place);
      *(typename R::Loose*)place = results[i];
    }
  }
};

template <class Done> constexpr Keep keeps = NOTHING;
template <int PITCH, Keep KEEP, class T> constexpr Keep keeps<Into<PITCH, KEEP, T>> = KEEP;

template <int LINES, int VECTORS, int PITCH, int A_LINE, int A_STEP, class T, class Done>
INLINE void micro_kernel(int line, int at, const T* a, const T* b, int depth, Done done) {
  typedef Register<T> R;
  typename R::Sum total[VECTORS][LINES];
  UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS; v++) total[v][i] = typename R::Sum{};
  a += line * A_LINE;
  if constexpr (keeps<Done> == ALL)
    UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS * LANES; v += 16)
      __builtin_prefetch(done.to + (line + i) * PITCH + at + v * 4 / sizeof(T), 1);
  // What `a` will be next: the following lines, or the following tile. Narrow steps have no room for a prefetch each.
  constexpr int LEVEL = A_STEP == 1 ? 3 : 2;
  const T* ahead = a + (A_STEP == 1 ? LINES * A_LINE : depth * A_STEP);
  if (LANES < 16 && at == 0)
    FOUR for (int n = 0; n < LINES * depth; n += 16) __builtin_prefetch(ahead + (A_STEP > 1) * line * (depth - 1) + n, 0, LEVEL);
  const T* end = b + depth * PITCH;
#if LANES < 16
#pragma GCC unroll 2
#endif
  do {
    if constexpr (LANES == 16) __builtin_prefetch(ahead, 0, LEVEL);
    if constexpr (keeps<Done> == BY_LINE)  // few rows, so `b` is read once
      UNROLL for (int v = 0; v < VECTORS * R::COUNT; v += 64 / sizeof(T)) __builtin_prefetch(b + depth * PITCH + v, 0, 2);
    ahead += A_STEP == 1 ? LINES : A_STEP;
    UNROLL for (int i = 0; i < LINES; i++) {
      auto x = a[i * A_LINE] - typename R::Value{};
      UNROLL for (int v = 0; v < VECTORS; v++) total[v][i] = fma(x, R::at(b + v * R::COUNT), total[v][i]);
    }
    a += A_STEP, b += PITCH;
  } while (b != end);
  UNROLL for (int v = 0; v < VECTORS; v++) done(line, at + v * R::COUNT, total[v]);
}

// Tails take four lines at a time where they can: fewer accumulators would not hide the latency of an FMA.
template <int VECTORS, int PITCH, int A_LINE, int A_STEP, class T, class Done>
static __attribute__((noinline)) void panel(int at, const T* a, const T* b, int lines, int depth, Done done) {
  int i = 0;
  if constexpr (VECTORS == 1)
    for (; lines - i >= 12; i += 12) micro_kernel<12, VECTORS, PITCH, A_LINE, A_STEP>(i, at, a, b, depth, done);
  for (; lines - i >= 6 && lines - i != 8; i += 6) micro_kernel<6, VECTORS, PITCH, A_LINE, A_STEP>(i, at, a, b, depth, done);
  for (; lines - i >= 4; i += 4) micro_kernel<4, VECTORS, PITCH, A_LINE, A_STEP>(i, at, a, b, depth, done);
  for (; i < lines; i++) micro_kernel<1, VECTORS, PITCH, A_LINE, A_STEP>(i, at, a, b, depth, done);
}

// WIDTH lanes of `b` are used. It has this PITCH, and at most 128 lines if that is 256 or more.
// With IN_BFLOAT16, which then bounds `depth`, the operands may be rounded to that.
template <int WIDTH, int PITCH, int A_LINE, int A_STEP, int IN_BFLOAT16 = 0, int MOST_LINES = 0, class T, class Done>
INLINE void product(const T* a, const T* b, int lines, int depth, Done done) {
#ifdef BFLOAT16_TILES
  if constexpr (IN_BFLOAT16 > 0) product_on_unit<WIDTH, PITCH, A_LINE, A_STEP, IN_BFLOAT16, MOST_LINES>(a, b, lines, depth, done);
  else
#elif defined(BFLOAT16_DOT)
  if constexpr (IN_BFLOAT16 > 0) {
    constexpr int PAIRS = (IN_BFLOAT16 + 1) / 2, A_PITCH = A_STEP == 1 ? padded(A_LINE / 2) : A_STEP;
    alignas(64) i32 a_pairs[(A_STEP == 1 ? MOST_LINES : PAIRS) * A_PITCH], b_pairs[PAIRS * PITCH];
    if constexpr (A_STEP == 1) pair_lanes<A_LINE>(a_pairs, a, lines, depth);
    else pair_lines<A_STEP, A_STEP>(a_pairs, a, depth);
    pair_lines<WIDTH, PITCH>(b_pairs, b, depth);
    return product<WIDTH, PITCH, A_STEP == 1 ? A_PITCH : 1, A_STEP>(a_pairs, b_pairs, lines, (depth + 1) / 2, done);
  } else
#endif
  {
    constexpr int COUNT = Register<T>::COUNT, SPAN = PANEL * COUNT, WHOLE = WIDTH / SPAN * SPAN;
    for (int at = 0; at < WHOLE; at += SPAN) {
      // Lines that lie a large power of two apart would crowd a few sets of the cache.
      if constexpr (PITCH >= 256 && WHOLE == PITCH) {
        alignas(64) T packed[128 * SPAN];
        for (int t = 0; t < depth; t++) __builtin_memcpy(packed + t * SPAN, b + t * PITCH + at, sizeof(T) * SPAN);
        panel<PANEL, SPAN, A_LINE, A_STEP>(at, a, packed, lines, depth, done);
      } else {
        panel<PANEL, PITCH, A_LINE, A_STEP>(at, a, b + at, lines, depth, done);
      }
    }
    if constexpr (WHOLE < WIDTH) panel<(WIDTH - WHOLE) / COUNT, PITCH, A_LINE, A_STEP>(WHOLE, a, b + WHOLE, lines, depth, done);
  }
}

// Adds a product to a piece of a tensor: where it lies if that is laid out like a tile, and else by way of `tile`.
template <int WIDTH, int PITCH, int A_LINE, int A_STEP, int IN_BFLOAT16 = 0, int MOST_LINES = 0, class T>
INLINE void add_product(Piece<T> to, T* tile, const T* a, const T* b, int depth) {
  const bool in_place = to.stride == 1 && to.count == PITCH && to.line_stride == PITCH;
  if (!in_place) __builtin_memset(tile, 0, to.lines * PITCH * sizeof(T));
  product<WIDTH, PITCH, A_LINE, A_STEP, IN_BFLOAT16, MOST_LINES>(a, b, to.lines, depth, Into<PITCH, ALL, T>{in_place ? to.data : tile});
  if (!in_place) store<PITCH, true>(to, tile);
}
