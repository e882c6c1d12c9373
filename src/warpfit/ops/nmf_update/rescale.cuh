// The multiplicative update of one entry, stretched by `step`. Zeros and NaN stay as they are.
__device__ REAL rescaled(REAL value, REAL above, REAL below, REAL step, REAL power, REAL least) {
  if (value == 0 || above == 0) return 0;
  REAL ratio = below == 0 ? 1 : above / below;
  if (power != 1) ratio = pow(ratio, power);
  const REAL stretched = step * ratio + (1 - step), floor = fmin(ratio, REAL(SHRINK));
  value *= stretched < floor ? floor : stretched;
  return value < least ? least : value;
}
