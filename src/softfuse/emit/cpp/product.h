// The one matrix product: to[line][:] = sum over t of a[line * A_LINE + t * A_STEP] * b[t][:].
// `a` is only ever broadcast, so it needs no packing, and `to` and `b` have the same pitch.
enum Keep { NOTHING, ALL, SCALED };  // what becomes of the old `to`; SCALED multiplies it by keep[:]

// Accumulators take 24 of 32 registers, or 12 of AVX2's 16.
constexpr int PANEL = LANES == 8 ? 2 : 4;

template <int LINES, int VECTORS, int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
INLINE void micro_kernel(T* to, const T* a, const T* b, int depth, const T* keep) {
  decltype(read(b)) total[LINES][VECTORS];
  UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = splat(T(0));
  _Pragma("GCC unroll 2") for (const T* end = b + depth * PITCH; b != end; a += A_STEP, b += PITCH) {
    UNROLL for (int i = 0; i < LINES; i++) {
      auto x = splat(a[i * A_LINE]);
      UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = fma(x, read(b + v * LANES), total[i][v]);
    }
  }
  UNROLL for (int i = 0; i < LINES; i++) UNROLL for (int v = 0; v < VECTORS; v++) {
    T* place = to + i * PITCH + v * LANES;
    if constexpr (KEEP == SCALED) total[i][v] = fma(read(place), read(keep + v * LANES), total[i][v]);
    if constexpr (KEEP == ALL) total[i][v] += read(place);
    write(place, total[i][v]);
  }
}

// Tails take four lines at a time where they can: fewer accumulators would not hide the latency of an FMA.
template <int VECTORS, int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
static __attribute__((noinline)) void panel(T* to, const T* a, const T* b, int lines, int depth, const T* keep) {
  int i = 0;
  if constexpr (sizeof(T) == 4) {
    for (; lines - i >= 6 && lines - i != 8; i += 6)
      micro_kernel<6, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep);
    for (; lines - i >= 4; i += 4)
      micro_kernel<4, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep);
  }
  for (; i < lines; i++)
    micro_kernel<1, VECTORS, PITCH, A_LINE, A_STEP, KEEP>(to + i * PITCH, a + i * A_LINE, b, depth, keep);
}

template <int PITCH, int A_LINE, int A_STEP, Keep KEEP, class T>
INLINE void product(T* to, const T* a, const T* b, int lines, int depth, const T* keep) {
  constexpr int WIDTH = PANEL * LANES, WHOLE = PITCH / WIDTH * WIDTH;
  for (int at = 0; at < WHOLE; at += WIDTH)
    panel<PANEL, PITCH, A_LINE, A_STEP, KEEP>(to + at, a, b + at, lines, depth, keep + at);
  if constexpr (WHOLE < PITCH)
    panel<(PITCH - WHOLE) / LANES, PITCH, A_LINE, A_STEP, KEEP>(to + WHOLE, a, b + WHOLE, lines, depth, keep + WHOLE);
}
