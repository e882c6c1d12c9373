// The multiplicative update of one entry, stretched by `step`. Zeros and NaN stay as they are.
__device__ REAL rescaled(REAL value, REAL numerator, REAL denominator, REAL step, REAL power,
                         REAL least) {
  if (value == 0 || numerator == 0) return 0;
  REAL ratio = denominator == 0 ? 1 : numerator / denominator;
  if (power != 1) ratio = pow(ratio, power);
  const REAL stretched = step * ratio + (1 - step), floor = fmin(ratio, REAL(SHRINK));
  value *= stretched < floor ? floor : stretched;
  return value < least ? least : value;
}
