// Operands in bfloat16. An i32 holds two steps of a product's sum, and one instruction takes both.
#if LANES != 16
#undef BFLOAT16_TILES
#undef BFLOAT16_DOT
#endif

#if defined(BFLOAT16_DOT) || defined(BFLOAT16_TILES)
INLINE vi side_by_side(vf low, vf high) {
  vi x;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(x) : "v"(low), "v"(high));
  return x;
}
INLINE vi interleaved(vf even, vf odd) {
  vi x, order = lane_numbers() | (lane_numbers() + LANES) << 16;
  asm("vpermw %2, %1, %0" : "=v"(x) : "v"(order), "v"(side_by_side(even, odd)));
  return x;
}
template <int PITCH> INLINE vi pair_at(const float* from, int t, int depth) {
  return interleaved(t < depth ? read(from + t * PITCH) : vf{}, t + 1 < depth ? read(from + (t + 1) * PITCH) : vf{});
}

// The sum runs down the lines. It is filled up with zeros to a multiple of STEPS.
template <int WIDTH, int PITCH, int STEPS = 2>
static __attribute__((noinline)) void pair_lines(i32* to, const float* from, int depth) {
  int t = 0;
  for (; t + 1 < depth; t += 2, to += PITCH)
    UNROLL for (int at = 0; at < WIDTH; at += LANES) write(to + at, pair_at<PITCH>(from + t * PITCH + at, 0, 2));
  for (; t < depth || t % STEPS; t += 2, to += PITCH)
    for (int at = 0; at < WIDTH; at += LANES) write(to + at, pair_at<PITCH>(from + at, t, depth));
}

// The sum runs along the lanes.
template <int PITCH> static __attribute__((noinline)) void pair_lanes(i32* to, const float* from, int lines, int depth) {
  for (int line = 0; line < lines; line++, to += padded(PITCH / 2), from += PITCH)
    UNROLL for (int at = 0; at < PITCH; at += 2 * LANES) {
      auto inside = [&](int at) { return at < PITCH ? where(lt(lane_numbers(), splat(depth - at)), read(from + at), vf{}) : vf{}; };
      write(to + at / 2, side_by_side(inside(at), inside(at + LANES)));
    }
}
#endif
