// Elementary functions. The float32 polynomials are minimax fits, and tests/test_cpp.py bounds their errors.
constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

#define BY_LANE(V, name, builtin)                                       \
  INLINE V name(V x) {                                                  \
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = builtin(x[lane]); \
    return x;                                                           \
  }
#define DOUBLE_BY_LANE(name) BY_LANE(vd, name, __builtin_##name)
#define BOTH_BY_LANE(name) DOUBLE_BY_LANE(name) BY_LANE(vf, name, __builtin_##name##f)
DOUBLE_BY_LANE(exp) DOUBLE_BY_LANE(exp2) DOUBLE_BY_LANE(expm1) DOUBLE_BY_LANE(tanh) DOUBLE_BY_LANE(erf)
DOUBLE_BY_LANE(log) DOUBLE_BY_LANE(log2) DOUBLE_BY_LANE(log1p)
BOTH_BY_LANE(sqrt) BOTH_BY_LANE(sin) BOTH_BY_LANE(cos) BOTH_BY_LANE(atan)
BOTH_BY_LANE(floor) BOTH_BY_LANE(ceil) BOTH_BY_LANE(rint)

template <class V> INLINE V pow(V a, V b) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = __builtin_pow(a[lane], b[lane]);
  return a;
}

INLINE vd fmod(vd a, vd b) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = __builtin_fmod(a[lane], b[lane]);
  return a;
}

// A quotient of 22 bits is at most 1 too large, and float64 holds its product with b exactly.
INLINE vf fmod(vf a, vf b) {
  vf quotient = abs(a / b);
  vi is_ordinary = lt(quotient, splat(0x1p22f)) & lt(abs(b), splat(INF));
  if (!across(is_ordinary, [](vi x, vi y) { return x & y; })) return as<vf>(fmod(as<vd>(a), as<vd>(b)));
  vd period = as<vd>(abs(b)), rest = as<vd>(abs(a)) - as<vd>(as<vi>(quotient)) * period;
  return with_sign_of(a, as<vf>(where(lt(rest, vd{}), rest + period, rest)));
}

template <class... Rest> INLINE vf polynomial(vf x, float highest, Rest... rest) {
  vf y = splat(highest);
  ((y = fma(y, x, splat(rest))), ...);
  return y;
}

// x = n ln 2 + rest, and power = 2^(n - 1): halved so that n may be 128, and exactly 0 for n = -126.
struct Reduced { vf rest, power; };
constexpr float ROUNDER = 12582912.f + 126.f;  // adding it leaves n + 126 in the low bits
INLINE Reduced reduced(vf x) {
  vf shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  return {fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x)), (vf)((vu)shifted << 23)};
}
INLINE vf clamped(vf x, float low, float high) { return smaller(splat(high), larger(splat(low), x)); }

INLINE vf exp(vf x) {
  Reduced r = reduced(clamped(x, -87.3f, 88.9f));
  return polynomial(r.rest, 0.0165804586f, 0.0837967802f, 0.333352802f, 0.999982922f, 1.99999941f, 2.f) * r.power;
}

INLINE vf exp2(vf x) {
#if defined(__AVX512DQ__) && LANES == 16
  // These split x at its floor, and see to infinities themselves.
  vf rest, y;
  asm("vreduceps $9, %1, %0" : "=v"(rest) : "v"(x));
  rest = polynomial(rest, 0.00186713057f, 0.00901702925f, 0.0557999139f, 0.24016445f, 0.693151312f, 1.f);
  asm("vscalefps %2, %1, %0" : "=v"(y) : "v"(rest), "v"(x));
  return y;
#else
  x = clamped(x, -126.f, 128.25f);
  vf shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
  vf twice = polynomial(rest, 0.00265294544f, 0.0193430256f, 0.111014675f, 0.480444842f, 1.38629396f, 2.f);
  return twice * (vf)((vu)shifted << 23);
#endif
}

INLINE vf expm1(vf x) {
  Reduced r = reduced(clamped(x, -30.f, 88.9f));
  vf tail = polynomial(r.rest, 0.00139465545f, 0.00836664395f, 0.0416662806f, 0.166665425f, 0.5f);
  return fma(fma(tail * r.rest, r.rest, r.rest), r.power, r.power - 0.5f) * 2.f;
}

INLINE vf tanh(vf x) {
  vf t = expm1(clamped(x, -10.f, 10.f) * 2.f);
  return t / (t + 2.f);
}

// x = 2^n m with m near 1. Returns log(m), or the whole result where x is 0, negative or not finite.
INLINE vf log_of_mantissa(vf x, vf& n) {
  vi exponent = ((vi)x - 0x3f3504f3) >> 23;
  vf f = (vf)((vu)x - ((vu)exponent << 23)) - 1.f, s = f / (f + 2.f), z = s * s;
  vf y = f - s * (f - z * polynomial(z, 0.298745962f, 0.399774435f, 0.666667771f));
  n = as<vf>(exponent);
  return where(lt(vf{}, x) & lt(x, splat(INF)), y, where(eq(x, vf{}), splat(-INF), where(lt(x, vf{}), splat(NOT_A_NUMBER), x)));
}

INLINE vf log(vf x) {
  vf n, y = log_of_mantissa(x, n);
  return fma(n, splat(0.693359375f), fma(n, splat(-2.12194440e-4f), y));
}

INLINE vf log2(vf x) {
  vf n, y = log_of_mantissa(x, n);
  return fma(y, splat(1.44269504f), n);
}

INLINE vf log1p(vf x) {
  vf u = x + 1.f, lost = (x - (u - 1.f)) / u;
  return log(u) + where(eq(lost, lost), lost, vf{});
}

INLINE vf erf(vf x) {
  vf a = clamped(abs(x), 0.f, 4.f);
  vf near = a * polynomial(a * a, 7.88912274e-05f, -0.000802084224f, 0.00518953545f, -0.0268544446f, 0.112836002f,
                           -0.376126271f, 1.12837917f);
  vf far = 1.f - exp(polynomial(a, -1.94024282e-05f, 0.000413202588f, -0.00406008274f, 0.024806606f, -0.107764871f,
                                -0.633843606f, -1.12925498f, 0.000117626505f));
  return with_sign_of(x, where(lt(a, splat(1.f)), near, far));
}

template <class V> INLINE V sigmoid(V x) { return 1 / (exp(-x) + 1); }
template <class V> INLINE V logsigmoid(V x) { return smaller(V{}, x) - log1p(exp(-abs(x))); }
template <class V> INLINE V logaddexp(V a, V b) { return maximum(a, b) + log1p(exp(-abs(where(eq(a, b), V{}, a - b)))); }
