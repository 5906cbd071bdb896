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
DOUBLE_BY_LANE(log) DOUBLE_BY_LANE(log2) DOUBLE_BY_LANE(log1p) DOUBLE_BY_LANE(atan) DOUBLE_BY_LANE(sin) DOUBLE_BY_LANE(cos)
BOTH_BY_LANE(sqrt) BOTH_BY_LANE(floor) BOTH_BY_LANE(ceil) BOTH_BY_LANE(rint)

INLINE bool all_of(vi mask) { return across(mask, [](vi x, vi y) { return x & y; }); }

INLINE vd pow(vd a, vd b) {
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
  if (!all_of(is_ordinary)) return as<vf>(fmod(as<vd>(a), as<vd>(b)));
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

INLINE vf atan(vf x) {
  vi is_far = lt(splat(1.f), abs(x));
  vf t = where(is_far, 1.f / abs(x), abs(x));
  vf y = t * polynomial(t * t, -0.00482252939f, 0.0247340463f, -0.0602031089f, 0.0996847153f, -0.140413269f,
                        0.199742138f, -0.333323926f, 1.f);
  y = where(eq(t, splat(1.f)), splat(0.785398163f), y);  // a grid's diagonals lie on the edges of buckets
  return with_sign_of(x, where(is_far, 1.57079633f - y, y));
}

// These are found in float64, so that they are exact where they can be. A lane's result never depends on another's.
template <class... Rest> INLINE vd polynomial(vd x, double highest, Rest... rest) {
  vd y = splat(highest);
  ((y = y * x + rest), ...);
  return y;
}

// sin(x - (n + phase) pi) (-1)^n, for the nearest n.
INLINE vf wave(vf x, float phase) {
  vf shifted = (x * 0.318309886f - phase) + 12582912.f;
  vd turns = as<vd>(shifted - 12582912.f + phase), r = as<vd>(x) - turns * 0x1.921fb5p+1 - turns * 3.178650954705639e-8;
  vd y = r * polynomial(r * r, 1. / 6227020800, -1. / 39916800, 1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.);
  return (vf)((vu)as<vf>(y) ^ ((vu)shifted << 31));
}

INLINE vf sin(vf x) {
  vi is_near = lt(abs(x), splat(0x1p19f));
  return all_of(is_near) ? wave(x, 0.f) : where(is_near, wave(x, 0.f), as<vf>(sin(as<vd>(x))));
}

INLINE vf cos(vf x) {
  vi is_near = lt(abs(x), splat(0x1p19f));
  return all_of(is_near) ? wave(x, -0.5f) : where(is_near, wave(x, -0.5f), as<vf>(cos(as<vd>(x))));
}

INLINE vf pow(vf a, vf b) {
  vi exponent = ((vi)a - 0x3f3504f3) >> 23;
  vd m = as<vd>((vf)((vu)a - ((vu)exponent << 23))), s = (m - 1.) / (m + 1.);
  vd y = s * 2.8853900817779268 * polynomial(s * s, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.);
  y = as<vd>(b) * (y + as<vd>(exponent));
  vf rough = as<vf>(y), shifted = clamped(rough, -200.f, 200.f) + 12582912.f;
  vd rest = (y - as<vd>(shifted - 12582912.f)) * 0.6931471805599453;
  vd power = polynomial(rest, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 0.5, 1., 1.);
  vf result = as<vf>(power * (vd)(as<vl>((vi)shifted - 0x4b400000 + 1023) << 52));
  vi vanishes = eq(a, vf{}) & lt(vf{}, b), is_positive = lt(vf{}, a) & lt(a, splat(INF));
  result = where(vanishes | lt(rough, splat(-200.f)), vf{}, result);
  vi is_ordinary = (vanishes & le(vi{}, (vi)a)) | (is_positive & lt(rough, splat(200.f)));
  return all_of(is_ordinary) ? result : where(is_ordinary, result, as<vf>(pow(as<vd>(a), as<vd>(b))));
}

template <class V> INLINE V sigmoid(V x) { return 1 / (exp(-x) + 1); }
template <class V> INLINE V logsigmoid(V x) { return smaller(V{}, x) - log1p(exp(-abs(x))); }
template <class V> INLINE V logaddexp(V a, V b) { return maximum(a, b) + log1p(exp(-abs(where(eq(a, b), V{}, a - b)))); }
