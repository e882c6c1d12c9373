// The multiplicative update of one entry, stretched by `step`. Zeros and NaN stay as they are.
__device__ REAL rescaled(REAL value, REAL above, REAL below, REAL step, REAL power, REAL least) {
  if (value == 0 || above == 0) return 0;
  const REAL ratio = below == 0 ? 1 : above / below;
  value *= step * (power == 1 ? ratio : pow(ratio, power)) + (1 - step);
  return value < least ? least : value;
}
