// The one matrix product: to[line][:] = sum over t of a[line * A_LINE + t * A_STEP] * b[t][:].
// `a` is only ever broadcast, so it needs no packing, and `to` and `b` have the same pitch.
enum Keep { NOTHING, ALL, SCALED, BY_LINE };  // what becomes of the old `to`; the last two multiply it by keep[]

// Accumulators take 24 of 32 registers, or 12 of AVX2's 16.
constexpr int PANEL = LANES == 8 ? 2 : 4;

// One register of T. A vector of LANES doubles would take two.
template <class T> struct Register {
  static constexpr int COUNT = LANES * 4 / sizeof(T);
  typedef T Value __attribute__((vector_size(LANES * 4)));
  typedef T Loose __attribute__((vector_size(LANES * 4), aligned(1)));
  INLINE Value at(const T* p) { return *(const Loose*)p; }
};
INLINE half_vd fma(half_vd a, half_vd b, half_vd c) { return a * b + c; }

template <int LINES, int VECTORS, int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
INLINE void micro_kernel(T* to, const T* a, const T* b, int depth, const T* keep) {
  typedef Register<T> R;
  typename R::Value total[LINES][VECTORS], zero = {};
  UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = zero;
  _Pragma("GCC unroll 2") for (const T* end = b + depth * PITCH; b != end; a += A_STEP, b += PITCH) {
    UNROLL for (int i = 0; i < LINES; i++) {
      auto x = a[i * A_LINE] - zero;
      UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = fma(x, R::at(b + v * R::COUNT), total[i][v]);
    }
  }
  UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS; v++) {
    T* place = to + i * PITCH + v * R::COUNT;
    if constexpr (KEEP == SCALED) total[i][v] = fma(R::at(place), R::at(keep + v * R::COUNT), total[i][v]);
    if constexpr (KEEP == BY_LINE) total[i][v] = fma(R::at(place), keep[i] - zero, total[i][v]);
    if constexpr (KEEP == ALL) total[i][v] += R::at(place);
    *(typename R::Loose*)place = total[i][v];
  }
}

// Tails take four lines at a time where they can: fewer accumulators would not hide the latency of an FMA.
template <int VECTORS, int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
static __attribute__((noinline)) void panel(T* to, const T* a, const T* b, int lines, int depth, const T* keep) {
  int i = 0;
  for (; lines - i >= 6 && lines - i != 8; i += 6)
    micro_kernel<6, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep + i * (KEEP == BY_LINE));
  for (; lines - i >= 4; i += 4)
    micro_kernel<4, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep + i * (KEEP == BY_LINE));
  for (; i < lines; i++)
    micro_kernel<1, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep + i * (KEEP == BY_LINE));
}

template <int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
INLINE void product(T* to, const T* a, const T* b, int lines, int depth, const T* keep) {
  constexpr int COUNT = Register<T>::COUNT, WIDTH = PANEL * COUNT, WHOLE = PITCH / WIDTH * WIDTH;
  for (int at = 0; at < WHOLE; at += WIDTH)
    panel<PANEL, PITCH, A_LINE, A_STEP, KEEP>(to + at, a, b + at, lines, depth, keep + at * (KEEP == SCALED));
  if constexpr (WHOLE < PITCH)
    panel<(PITCH - WHOLE) / COUNT, PITCH, A_LINE, A_STEP, KEEP>(to + WHOLE, a, b + WHOLE, lines, depth, keep + WHOLE * (KEEP == SCALED));
}
