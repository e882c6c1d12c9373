// Real and complex values, and one row's share of the product.

#if COMPLEX
struct alignas(2 * sizeof(REAL)) Value {
  REAL real, imaginary;
};

__device__ Value operator+(Value x, Value y) { return {x.real + y.real, x.imaginary + y.imaginary}; }

__device__ Value operator*(Value x, Value y) {
  return {x.real * y.real - x.imaginary * y.imaginary, x.real * y.imaginary + x.imaginary * y.real};
}

__device__ void atomicAdd(Value* sum, Value x) {
  atomicAdd(&sum->real, x.real);
  atomicAdd(&sum->imaginary, x.imaginary);
}
#else
using Value = REAL;
#endif

struct Operands {
  const Index *__restrict__ a_columns, *__restrict__ b_pointers, *__restrict__ b_columns;
  const Value *__restrict__ a_values, *__restrict__ b_values;
  const OutIndex* __restrict__ known_columns;  // a plan's columns of the result, or null
  OutIndex* __restrict__ c_columns;
  Value* __restrict__ c_values;

  __device__ void write(OutIndex place, int column, Value value) const {
    c_columns[place] = column;
    c_values[place] = value;
  }
};

// A team with no row gets a job of zeros, so that all lanes of its warp keep in step.
struct Job {
  Index a_start, entries;
  OutIndex c_start;  // this and `outputs` are known in the numeric pass
  int outputs, products, first, last;
};
