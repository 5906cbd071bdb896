// Stands in for amx.h on a CPU without the matrix unit.
static __thread struct { bool is_shaped; i32 words[8][16][16]; } modelled;

// Registers begin as NaN, so that one which is never filled shows.
struct MatrixUnit {
  MatrixUnit() { modelled.is_shaped = true, __builtin_memset(modelled.words, 0xff, sizeof modelled.words); }
  ~MatrixUnit() { modelled.is_shaped = false; }
};

static auto& words_of(int name) {
  if (!modelled.is_shaped) __builtin_trap();
  return modelled.words[name];
}
template <int TO, int PITCH> static void unit_load(const i32* from) {
  for (int line = 0; line < 16; line++) write(words_of(TO)[line], read(from + line * PITCH));
}
template <int FROM, int PITCH> static void unit_store(float* to) {
  for (int line = 0; line < 16; line++) write(to + line * PITCH, (vf)read(words_of(FROM)[line]));
}
template <int SUM, int A, int B> static void unit_multiply() {
  for (int line = 0; line < 16; line++) {
    vf even = {}, odd = {};
    for (int t = 0; t < 16; t++) {
      const vi a = splat(words_of(A)[line][t]), b = read(words_of(B)[t]);
      even += (vf)(a << 16) * (vf)(b << 16), odd += (vf)(a & -65536) * (vf)(b & -65536);
    }
    write(words_of(SUM)[line], (vi)((vf)read(words_of(SUM)[line]) + (even + odd)));
  }
}
static void unit_clear_sums() {
  for (int name = 0; name < 4; name++) __builtin_memset(words_of(name), 0, sizeof words_of(name));
}
