// Stands in for amx.h on a CPU without the matrix unit.
static __thread struct { bool is_shaped; i32 words[8][16][16]; } modelled;

// Registers begin as NaN, so that one which is never filled shows.
struct MatrixUnit {
  MatrixUnit() { modelled.is_shaped = true, __builtin_memset(modelled.words, 0xff, sizeof modelled.words); }
  ~MatrixUnit() { modelled.is_shaped = false; }
};

template <int TO, int PITCH> static void unit_load(const i32* from) {
  for (int line = 0; line < 16; line++) write(modelled.words[TO][line], read(from + line * PITCH));
}
template <int FROM, int PITCH> static void unit_store(float* to) {
  for (int line = 0; line < 16; line++) write(to + line * PITCH, (vf)read(modelled.words[FROM][line]));
}
template <int SUM, int A, int B> static void unit_multiply() {
  if (!modelled.is_shaped) __builtin_trap();
  for (int line = 0; line < 16; line++) {
    vf sum = (vf)read(modelled.words[SUM][line]);
    for (int t = 0; t < 16; t++) {
      const vi a = splat(modelled.words[A][line][t]), b = read(modelled.words[B][t]);
      sum += (vf)(a << 16) * (vf)(b << 16) + (vf)(a & -65536) * (vf)(b & -65536);
    }
    write(modelled.words[SUM][line], (vi)sum);
  }
}
static void unit_clear_sums() { __builtin_memset(modelled.words, 0, 4 * sizeof modelled.words[0]); }
