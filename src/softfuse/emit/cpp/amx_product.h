// Products on the matrix unit: registers 0 to 3 hold sums, 4 and 5 hold `a`, and 6 and 7 hold `b`.
#ifdef BFLOAT16_TILES
constexpr int UNIT_SPAN = 2 * LANES;  // lines and lanes of four registers of sums, and steps of one instruction

template <int A_PITCH, int PITCH> INLINE void unit_sums(const i32* a, const i32* b, int depth, bool wide) {
  unit_clear_sums();
  for (int t = 0; t < depth; t += UNIT_SPAN, a += LANES, b += LANES * PITCH) {
    unit_load<4, A_PITCH>(a), unit_load<6, PITCH>(b), unit_multiply<0, 4, 6>();
    unit_load<5, A_PITCH>(a + LANES * A_PITCH), unit_multiply<1, 5, 6>();
    if (wide) unit_load<7, PITCH>(b + LANES), unit_multiply<2, 4, 7>(), unit_multiply<3, 5, 7>();
  }
}

// The unit wants the sum along the lanes of `a`.
template <int TO_PITCH, int PITCH> static __attribute__((noinline)) void pair_turned(i32* to, const float* from, int lines, int depth) {
  for (int t = 0; t < depth; t += UNIT_SPAN)
    for (int line = 0; line < lines; line += LANES) {
      vi x[LANES];
      if (t + UNIT_SPAN <= depth) { UNROLL for (int n = 0; n < LANES; n++) x[n] = pair_at<PITCH>(from + (t + 2 * n) * PITCH + line, 0, 2); }
      else { UNROLL for (int n = 0; n < LANES; n++) x[n] = pair_at<PITCH>(from + line, t + 2 * n, depth); }
      transpose(x);
      UNROLL for (int n = 0; n < LANES; n++) write(to + (line + n) * TO_PITCH + t / 2, x[n]);
    }
}

template <int LINES, class Done> INLINE void hand_over(int line, int at, const float* sums, Done done) {
  vf results[LINES];
  UNROLL for (int i = 0; i < LINES; i++) results[i] = read(sums + i * LANES);
  done(line, at, results);
}

// The unit works on one block of sums while `done` takes the one before. Lines beyond `lines` are never handed over.
template <int WIDTH, int A_PITCH, int PITCH, class Done>
static __attribute__((noinline)) void unit_product(const i32* a, const i32* b, int lines, int depth, Done done) {
  alignas(64) float sums[2][UNIT_SPAN * LANES];
  auto is_wide = [](int at) { return WIDTH % UNIT_SPAN == 0 || at + LANES < WIDTH; };
  unit_sums<A_PITCH, PITCH>(a, b, depth, is_wide(0));
  for (int at = 0; at < WIDTH; at += UNIT_SPAN)
    for (int first = 0; first < lines; first += UNIT_SPAN) {
      unit_store<0, LANES>(sums[0]), unit_store<1, LANES>(sums[0] + LANES * LANES);
      if (is_wide(at)) unit_store<2, LANES>(sums[1]), unit_store<3, LANES>(sums[1] + LANES * LANES);
      const int next_line = first + UNIT_SPAN < lines ? first + UNIT_SPAN : 0, next_at = next_line ? at : at + UNIT_SPAN;
      if (next_at < WIDTH) unit_sums<A_PITCH, PITCH>(a + next_line * A_PITCH, b + next_at, depth, is_wide(next_at));
      const int count = least(UNIT_SPAN, lines - first);
      for (int v = 0; v < 1 + is_wide(at); v++) {
        int i = 0;
        for (; i + 8 <= count; i += 8) hand_over<8>(first + i, at + v * LANES, sums[v] + i * LANES, done);
        for (; i < count; i++) hand_over<1>(first + i, at + v * LANES, sums[v] + i * LANES, done);
      }
    }
}

template <int WIDTH, int PITCH, int A_LINE, int A_STEP, int MOST_DEPTH, int MOST_LINES, class Done>
INLINE void product_on_unit(const float* a, const float* b, int lines, int depth, Done done) {
  constexpr int PAIRS = padded((MOST_DEPTH + 1) / 2), A_PITCH = A_STEP == 1 ? padded(A_LINE / 2) : PAIRS;
  alignas(64) i32 a_pairs[(MOST_LINES + UNIT_SPAN - 1) / UNIT_SPAN * UNIT_SPAN * A_PITCH], b_pairs[PAIRS * PITCH];
  if constexpr (A_STEP == 1) pair_lanes<A_LINE>(a_pairs, a, lines, depth);
  else pair_turned<A_PITCH, A_STEP>(a_pairs, a, lines, depth);
  pair_lines<WIDTH, PITCH, UNIT_SPAN>(b_pairs, b, depth);
  unit_product<WIDTH, A_PITCH, PITCH>(a_pairs, b_pairs, lines, depth, done);
}
#endif
