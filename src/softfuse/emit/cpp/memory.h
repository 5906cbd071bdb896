// Moving elements between tensors, of any dtype and strides, and tiles.
struct bfloat16 { unsigned short raw; };
struct float16 { unsigned short raw; };
struct boolean { unsigned char raw; };

typedef unsigned short halves __attribute__((vector_size(LANES * 2)));

#if defined(__F16C__) && LANES == (defined(__AVX512F__) ? 16 : 8)
INLINE vf from_float16(halves h) {
  vf x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(h));
  return x;
}
INLINE halves to_float16(vf x) {
  halves h;
  asm("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(x));
  return h;
}
INLINE vf round_to_float16(vf x) { return from_float16(to_float16(x)); }
#else
INLINE vf from_float16(halves packed) {
  vu h = as<vu>(packed), shifted = (h & 0x7fff) << 13, exponent = shifted & 0x0f800000;
  vf normal = (vf)(shifted + (112u << 23)), tiny = (vf)(shifted + (113u << 23)) - 0x1p-14f;
  vf x = where(exponent == 0x0f800000, (vf)(shifted | 0x7f800000), where(exponent == 0, tiny, normal));
  return (vf)((vu)x | (h & 0x8000) << 16);
}

// Adding a power of two 13 bits above the value rounds away the bits that float16 lacks.
INLINE vf round_to_float16(vf x) {
  vf a = abs(x), rounder = clamped((vf)((vu)a & 0x7f800000), 0x1p-14f, 0x1p16f) * 0x1p13f;
  a = (a + rounder) - rounder;
  return with_sign_of(x, where(lt(splat(65504.f), a), splat(INF), a));
}

INLINE halves to_float16(vf x) {
  vf a = abs(round_to_float16(x));
  vi normal = (vi)(((vu)a >> 13) - (112u << 10)), tiny = (vi)(a + 0.5f) & 0x3ff;
  vi special = where(ne(a, a), splat(0x7e00), splat(0x7c00));
  vu magnitude = (vu)where(lt(a, splat(0x1p-14f)), tiny, where(lt(a, splat(INF)), normal, special));
  return as<halves>(magnitude | ((vu)x >> 16 & 0x8000));
}
#endif

INLINE vf round_to_bfloat16(vf x) {
  vu rounded = ((vu)x + 0x7fff + ((vu)x >> 16 & 1)) & 0xffff0000;
  return where(ne(x, x), splat(NOT_A_NUMBER), (vf)rounded);
}

// LANES elements as a tensor holds them, and their conversion to and from the vector type V.
template <class S> struct Stored {
  typedef S Raw;
  typedef S Packed __attribute__((vector_size(LANES * sizeof(S))));
  template <class V> INLINE V widen(Packed x) { return as<V>(x); }
  template <class V> INLINE Packed pack(V x) { return as<Packed>(x); }
};
template <> struct Stored<boolean> : Stored<unsigned char> {
  template <class V> INLINE V widen(Packed x) { return as<vi>(x) != 0; }
  INLINE Packed pack(vi x) { return as<Packed>(x & 1); }
};
template <> struct Stored<bfloat16> : Stored<unsigned short> {
  template <class V> INLINE V widen(Packed x) { return (vf)(as<vu>(x) << 16); }
  INLINE Packed pack(vf x) { return as<Packed>((vu)round_to_bfloat16(x) >> 16); }
};
template <> struct Stored<float16> : Stored<unsigned short> {
  template <class V> INLINE V widen(Packed x) { return from_float16(x); }
  INLINE Packed pack(vf x) { return to_float16(x); }
};

// Lanes from `count` on are read as 0.
template <class V, class S> INLINE V fetch(const S* from, i64 stride, int count) {
  typename Stored<S>::Packed x = {};
  auto raw = (const typename Stored<S>::Raw*)from;
  if (count >= LANES && stride == 1) __builtin_memcpy(&x, raw, sizeof x);
  else if (count >= LANES) { UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = raw[lane * stride]; }
  else for (int lane = 0; lane < count; lane++) x[lane] = raw[lane * stride];
  return Stored<S>::template widen<V>(x);
}

template <class V, class S> INLINE void put(S* to, i64 stride, int count, V value) {
  typename Stored<S>::Packed x = Stored<S>::pack(value);
  auto raw = (typename Stored<S>::Raw*)to;
  if (count >= LANES && stride == 1) __builtin_memcpy(raw, &x, sizeof x);
  else for (int lane = 0; lane < least(count, LANES); lane++) raw[lane * stride] = x[lane];
}

template <class V> INLINE void transpose(V (&x)[LANES]) {
  UNROLL for (int width = 1; width < LANES; width *= 2) UNROLL for (int n = 0; n < LANES; n++) {
    if (n & width) continue;
    V a = x[n], b = x[n | width];
    vi lane = lane_numbers(), upper = (lane & width) != 0;
    x[n] = mixed(a, b, where(upper, (lane ^ width) + LANES, lane));
    x[n | width] = mixed(a, b, where(upper, lane + LANES, lane ^ width));
  }
}

// A piece of a tensor: `lines` lines of `count` elements.
template <class S> struct Piece { S* data; int lines; i64 line_stride; int count; i64 stride; };

template <int PITCH, class T, class S> static __attribute__((noinline)) void stage(T* tile, Piece<S> from) {
  typedef decltype(read(tile)) V;
  int turned = 0;
  if constexpr (sizeof(T) == 4) {
    turned = from.line_stride == 1 && from.stride != 1 ? from.lines / LANES * LANES : 0;
    for (int at = 0; at < PITCH; at += LANES)
      for (int line = 0; line < turned; line += LANES) {
        V x[LANES];
        const S* source = from.data + line + at * from.stride;
        if (at + LANES <= from.count) {
          UNROLL for (int n = 0; n < LANES; n++) x[n] = fetch<V>(source + n * from.stride, 1, LANES);
          UNROLL for (int n = 0; n < LANES; n++) __builtin_prefetch(source + (PITCH + n) * from.stride, 0, 2);  // the next tile
        } else {
          UNROLL for (int n = 0; n < LANES; n++) x[n] = at + n < from.count ? fetch<V>(source + n * from.stride, 1, LANES) : V{};
        }
        transpose(x);
        UNROLL for (int n = 0; n < LANES; n++) write(tile + (line + n) * PITCH + at, x[n]);
      }
  }
  if (from.stride == 1 && from.count == PITCH) {  // the usual case, with a loop that the compiler can see through
    for (int line = turned; line < from.lines; line++)
      UNROLL for (int at = 0; at < PITCH; at += LANES)
        write(tile + line * PITCH + at, fetch<V>(from.data + line * from.line_stride + at, 1, LANES));
    return;
  }
  for (int line = turned; line < from.lines; line++)
    for (int at = 0; at < PITCH; at += LANES) {
      const S* source = from.data + line * from.line_stride + at * from.stride;
      write(tile + line * PITCH + at, fetch<V>(source, from.stride, from.count - at));
    }
}

// A tensor that is laid out like the tile is used where it lies.
template <int PITCH, class T, class S> INLINE const T* staged(T* tile, Piece<S> from) {
  if constexpr (__is_same(S, T))
    if (from.count == PITCH && from.stride == 1 && (from.line_stride == PITCH || from.lines == 1)) return from.data;
  stage<PITCH>(tile, from);
  return tile;
}

// Keeps the first `slots` tiles of a streamed matrix as they were staged, for as long as their addresses stay the same.
template <int LINES, int PITCH, int MOST_SLOTS, class T> struct Shelf {
  T* tiles;
  i64 slots, all_lines;
  const void* sources[MOST_SLOTS] = {};

  // `from` starts at line `first` of the matrix, and may be a part of a tile.
  template <class S> __attribute__((always_inline)) const T* staged_at(i64 first, T* tile, Piece<S> from) {
    const i64 slot = first / LINES, skipped = first % LINES;
    if (slot >= slots) return staged<PITCH>(tile, from);
    T* const kept = tiles + slot * LINES * PITCH;
    from.data -= skipped * from.line_stride;
    from.lines = least(LINES, all_lines - slot * LINES);
    if (sources[slot] != from.data) stage<PITCH>(kept, from);
    sources[slot] = from.data;
    return kept + skipped * PITCH;
  }
};

template <int PITCH, bool ADD, class T, class S> static __attribute__((noinline)) void store(Piece<S> to, const T* tile) {
  typedef decltype(read(tile)) V;
  auto finish = [](S* place, i64 stride, int count, V x) __attribute__((always_inline)) {
    if constexpr (ADD) x += fetch<V>(place, stride, count);
    put(place, stride, count, x);
  };
  if constexpr (ADD)
    if (!to.stride) {  // a step that is 0 at run time, so that a vector's lanes would overwrite each other
      for (int line = 0; line < to.lines; line++) {
        T total = 0;
        for (int at = 0; at < to.count; at++) total += tile[line * PITCH + at];
        finish(to.data + line * to.line_stride, 0, 1, splat(total));
      }
      return;
    }
  int turned = 0;
  if constexpr (sizeof(T) == 4) {
    turned = to.line_stride == 1 && to.stride != 1 ? to.lines / LANES * LANES : 0;
    for (int at = 0; at < to.count; at += LANES)
      for (int line = 0; line < turned; line += LANES) {
        V x[LANES];
        UNROLL for (int n = 0; n < LANES; n++) x[n] = read(tile + (line + n) * PITCH + at);
        transpose(x);
        UNROLL for (int n = 0; n < LANES; n++)
          if (at + n < to.count) finish(to.data + line + (at + n) * to.stride, 1, LANES, x[n]);
      }
  }
  if (to.stride == 1 && to.count == PITCH) {  // the usual case, with a loop that the compiler can see through
    for (int line = turned; line < to.lines; line++)
      UNROLL for (int at = 0; at < PITCH; at += LANES)
        finish(to.data + line * to.line_stride + at, 1, LANES, read(tile + line * PITCH + at));
    return;
  }
  for (int line = turned; line < to.lines; line++)
    for (int at = 0; at < to.count; at += LANES)
      finish(to.data + line * to.line_stride + at * to.stride, to.stride, to.count - at, read(tile + line * PITCH + at));
}

// Running sums within a tile, across its lines or along them.
template <int PITCH, bool ACROSS, bool REVERSE, bool IN_LOGS, class T>
INLINE void scan(T* to, const T* from, int lines, int count) {
  auto join = [](auto total, auto x) {
    if constexpr (IN_LOGS) return logaddexp(total, x);
    else return total + x;
  };
  const int steps = ACROSS ? lines : count, step = (ACROSS ? PITCH : 1) * (REVERSE ? -1 : 1);
  for (int at = 0; at < (ACROSS ? PITCH : lines); at += LANES) {
    auto total = splat(T(0));
    for (int n = 0, place = (ACROSS ? at : at * PITCH) + (REVERSE ? (1 - steps) * step : 0); n < steps; n++, place += step) {
      auto x = ACROSS ? read(from + place) : fetch<decltype(total)>(from + place, PITCH, lines - at);
      total = n ? join(total, x) : x;
      if constexpr (ACROSS) write(to + place, total);
      else put(to + place, PITCH, lines - at, total);
    }
  }
}

// Each element comes from the line that `places` gives, or from that position of its own line.
template <int PITCH, int SOURCE_PITCH, bool ACROSS, class T, class I>
INLINE void take(T* to, const T* from, const I* places, int lines) {
  for (int line = 0; line < lines; line++)
    for (int at = 0; at < PITCH; at++) {
      const I place = places[line * PITCH + at];
      to[line * PITCH + at] = from[ACROSS ? place * SOURCE_PITCH + at : line * SOURCE_PITCH + place];
    }
}

// Tiny probabilities make denormal products, and each costs an x86 core a microcode assist.
struct FlushDenormals {
#ifdef __SSE__
  unsigned saved = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};
