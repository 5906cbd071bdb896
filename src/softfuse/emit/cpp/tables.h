// Reading and adding at positions that are computed.

// One subscript of a gather, in each lane.
template <class V> struct Subscript {
  V at;
  i64 stride, last;
};
template <class V> INLINE Subscript<V> subscript(V at, i64 last, i64 stride) {
  if constexpr (__is_same(V, vi)) return {smaller(larger(at, V{}), splat(i32(least(last, 0x7fffffff)))), stride, last};
  else return {smaller(larger(at, V{}), splat(last)), stride, last};
}

template <class V, class S, class... Subscripts> INLINE V gather(const S* from, Subscripts... by) {
  typename Stored<S>::Packed x;
  auto raw = (const typename Stored<S>::Raw*)from;
  UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = raw[(0 + ... + (by.at[lane] * by.stride))];
  return Stored<S>::template widen<V>(x);
}

template <class V, class T, class... Subscripts> INLINE void scatter(V x, int count, T* to, Subscripts... by) {
  UNROLL for (int lane = 0; lane < LANES; lane++)
    if (lane < count) to[(0 + ... + (by.at[lane] * by.stride))] += x[lane];
}

// Positions by distance change slowly, so most lanes share one with a neighbour: across the lanes, or down the lines.
// These use that where offsets fit 32 bits.
template <class... Subscripts> INLINE bool fits(Subscripts... by) { return (0 + ... + (by.last * by.stride)) < 0x7fffffff; }
template <class... Subscripts> INLINE vi offsets_of(Subscripts... by) { return (vi{} + ... + (by.at * i32(by.stride))); }

INLINE unsigned true_lanes(vi mask) {
#if defined(__AVX512DQ__) && LANES == 16
  return __builtin_ia32_cvtd2mask512(mask);
#elif defined(__AVX2__) && LANES == 8
  return __builtin_ia32_movmskps256((vf)mask);
#else
  unsigned found = 0;
  UNROLL for (int lane = 0; lane < LANES; lane++) found |= mask[lane] & 1 << lane;
  return found;
#endif
}

// From the first flag that is set to the last.
struct Span { i64 first, count; };
INLINE Span true_span(const i32* flags, int count) {
  i64 first = count, stop = 0;
  for (int at = 0; at < count; at += LANES)
    if (const unsigned set = true_lanes(read(flags + at) & lt(lane_numbers(), splat(count - at))))
      first = least(first, at + __builtin_ctz(set)), stop = at + 32 - __builtin_clz(set);
  return {first, stop - first};
}

template <class... Subscripts> INLINE vf gather_across(const float* from, Subscripts... by) {
  if (!fits(by...)) return gather<vf>(from, by...);
  const vi at = offsets_of(by...), first = eq(at, splat(at[0]));
  if (true_lanes(~(first | eq(at, splat(at[LANES - 1]))))) return gather<vf>(from, Subscript<vi>{at, 1});
  return where(first, splat(from[at[0]]), splat(from[at[LANES - 1]]));
}

template <class... Subscripts> INLINE void scatter_across(vf x, int count, float* to, Subscripts... by) {
  if (!fits(by...) || count < LANES) return scatter(x, count, to, by...);
  const vi at = offsets_of(by...), first = eq(at, splat(at[0]));
  auto total = [](vf x) LAMBDA { return across(x, [](vf a, vf b) LAMBDA { return a + b; }); };
  if (true_lanes(~(first | eq(at, splat(at[LANES - 1]))))) return scatter(x, LANES, to, Subscript<vi>{at, 1});
  to[at[0]] += total(where(first, x, vf{}));
  if (true_lanes(~first)) to[at[LANES - 1]] += total(where(first, vf{}, x));
}

// What each lane last read, or has yet to add.
struct Held {
  vi at = splat(-1);
  vf value = {};
};

template <class... Subscripts> INLINE vf gather_down(Held& held, const float* from, Subscripts... by) {
  if (!fits(by...)) return gather<vf>(from, by...);
  const vi at = offsets_of(by...);
  const unsigned moved = true_lanes(ne(at, held.at));
  if (moved & (moved - 1)) held.value = gather<vf>(from, Subscript<vi>{at, 1});
  else if (moved) held.value = where(ne(at, held.at), splat(from[at[__builtin_ctz(moved)]]), held.value);
  held.at = at;
  return held.value;
}

INLINE void release(const Held& held, vi leaving, float* to) {
  for (unsigned rest = true_lanes(leaving & le(vi{}, held.at)); rest; rest &= rest - 1)
    to[held.at[__builtin_ctz(rest)]] += held.value[__builtin_ctz(rest)];
}

template <class... Subscripts> INLINE void scatter_down(Held& held, vf x, int count, float* to, Subscripts... by) {
  if (!fits(by...)) return scatter(x, count, to, by...);
  const vi at = where(lt(lane_numbers(), splat(count)), offsets_of(by...), splat(-1)), moved = ne(at, held.at);
  release(held, moved, to);
  held = {at, where(moved, x, held.value + x)};
}

// Rows of a table, which become the tile's lines, or its lanes if TURNED.
template <class S, bool TURNED> struct Rows { S* data; const i64* offsets; int rows; int count; i64 stride; };

template <class... Subscripts> INLINE void locate(i64* offsets, Subscripts... by) {
  UNROLL for (int lane = 0; lane < LANES; lane++) offsets[lane] = (0 + ... + (by.at[lane] * by.stride));
}

template <int PITCH, class T, class S, bool TURNED>
static __attribute__((noinline)) const T* staged(T* tile, Rows<S, TURNED> from) {
  typedef decltype(read(tile)) V;
  auto piece = [&](int row, int at) __attribute__((always_inline)) {
    return row < from.rows ? fetch<V>(from.data + from.offsets[row] + at * from.stride, from.stride, from.count - at) : V{};
  };
  // The hardware cannot guess where the next row lies.
  for (int row = 0; row < from.rows; row++)
    for (int at = 0; at < from.count; at += 64 / sizeof(S)) __builtin_prefetch(from.data + from.offsets[row] + at * from.stride);
  if constexpr (!TURNED) {
    for (int row = 0; row < from.rows; row++)
      for (int at = 0; at < PITCH; at += LANES) write(tile + row * PITCH + at, piece(row, at));
  } else {
    for (int row = 0; row < PITCH; row += LANES)
      for (int at = 0; at < from.count; at += LANES) {
        V x[LANES];
        UNROLL for (int n = 0; n < LANES; n++) x[n] = piece(row + n, at);
        if constexpr (sizeof(T) == 4) transpose(x);
        UNROLL for (int n = 0; n < LANES; n++) {
          if (at + n >= from.count) break;
          if constexpr (sizeof(T) == 4) write(tile + (at + n) * PITCH + row, x[n]);
          else for (int lane = 0; lane < LANES; lane++) tile[(at + n) * PITCH + row + lane] = x[lane][n];
        }
      }
  }
  return tile;
}
