// The instructions of Intel's matrix unit, whose eight registers each hold 16 lines of one vector.
#ifndef BFLOAT16_TILES
struct MatrixUnit {};
#else
// Other libraries shape the registers in their own ways, so what was there is put back.
struct MatrixUnit {
  struct Shapes { unsigned char palette[16]; unsigned short bytes[16]; unsigned char lines[16]; } saved;
  MatrixUnit() {
    static constexpr Shapes whole = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0\n ldtilecfg %1" : "=m"(saved) : "m"(whole));
  }
  ~MatrixUnit() { asm volatile("ldtilecfg %0" : : "m"(saved)); }
};

template <int TO, int PITCH> INLINE void unit_load(const i32* from) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(i64(PITCH) * 4), "i"(TO) : "memory");
}
template <int FROM, int PITCH> INLINE void unit_store(float* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(i64(PITCH) * 4), "i"(FROM) : "memory");
}
template <int SUM, int A, int B> INLINE void unit_multiply() {
  asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" : : "i"(B), "i"(A), "i"(SUM));
}
INLINE void unit_clear_sums() { asm volatile("tilezero %tmm0\n tilezero %tmm1\n tilezero %tmm2\n tilezero %tmm3"); }
#endif
