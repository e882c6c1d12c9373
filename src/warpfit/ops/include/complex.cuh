// Complex numbers, and the same functions for real ones, so that one kernel serves both.

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class Real>
__device__ Real real_part(Real value) { return value; }
template <class Real>
__device__ Real real_part(Complex<Real> value) { return value.re; }

template <class Real>
__device__ Real conjugate(Real value) { return value; }
template <class Real>
__device__ Complex<Real> conjugate(Complex<Real> value) { return {value.re, -value.im}; }

template <class Real>
__device__ bool is_zero(Real value) { return value == 0; }
template <class Real>
__device__ bool is_zero(Complex<Real> value) { return value.re == 0 && value.im == 0; }

template <class Real>
__device__ void add_product(Real& sum, Real a, Real b) { sum = fma(a, b, sum); }
template <class Real>
__device__ void add_product(Complex<Real>& sum, Complex<Real> a, Complex<Real> b) {
  sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
  sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
}

// A function of the real part, and of the imaginary part if there is one.
template <class Real, class Function>
__device__ Real each_part(Real value, Function function) { return function(value); }
template <class Real, class Function>
__device__ Complex<Real> each_part(Complex<Real> value, Function function) {
  return {function(value.re), function(value.im)};
}
