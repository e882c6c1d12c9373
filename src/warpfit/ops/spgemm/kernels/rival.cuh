// The order in which entries compete for a place in the result.

#if VALUE_BYTES == 4
using Key = unsigned;
#else
using Key = unsigned long long;
#endif

constexpr Key ABSENT = 0, SIGN = Key(1) << (8 * VALUE_BYTES - 1);

// Keys rise with their values. Both zeros have one key, and NaN has the highest.
__device__ Key key_of_float(Key bits, Key infinity) {
  const Key size = bits & ~SIGN;
  return size > infinity ? ~Key(0) : bits & SIGN ? SIGN - size : SIGN + size;
}

__device__ Key key_of(float x) { return key_of_float(__float_as_uint(x), 0x7f800000); }
__device__ Key key_of(double x) { return key_of_float(__double_as_longlong(x), 0x7ffULL << 52); }
__device__ Key key_of(unsigned long long x) { return x ^ SIGN; }

__device__ unsigned most_in_warp(unsigned key) { return __reduce_max_sync(FULL_MASK, key); }

__device__ unsigned long long most_in_warp(unsigned long long key) {
  const unsigned long long high = most_in_warp(unsigned(key >> 32));
  return high << 32 | most_in_warp(key >> 32 == high ? unsigned(key) : 0);
}

// Of equal keys the lower `order` wins, which rises with the column.
struct Rival {
  Key key;
  int order;

  __device__ bool beats(Rival other) const {
    return key > other.key || (key == other.key && order < other.order);
  }
};

// Values as they compare, which is quicker than by keys. Only NaN is then out of order.
__device__ float number(float x) { return x; }
__device__ double number(double x) { return x; }
__device__ long long number(unsigned long long x) { return x; }

__device__ float lowest(float) { return __uint_as_float(0xff800000); }
__device__ double lowest(double) { return lowest(0.0f); }
__device__ unsigned long long lowest(unsigned long long) { return 1ULL << 63; }

// A place in a row's list or table. One with no entry has the order NO_COLUMN.
struct Contender {
  Value value = lowest(Value{});
  int order = NO_COLUMN;

  __device__ Key key() const { return order == NO_COLUMN ? ABSENT : key_of(value); }
};
