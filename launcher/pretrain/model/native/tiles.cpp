// Small matrices in fp32, and their product in registers. The other sources follow this one.
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size();
// A tile of a product fills the registers: 32 with AVX-512, and 16 with AVX2.
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  float* at(int64_t row, int64_t column = 0) const { return data + row * row_stride + column * column_stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {at(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

enum Mode { SET, ADD };

struct Nothing {
  void operator()(int64_t) const {}
};

// `meanwhile` is called for each step of the depth. The arithmetic hides the time of a load or two.
template <int ROWS, int VECTORS, typename Chore = Nothing>
C10_ALWAYS_INLINE void multiply_tile(Mode mode, Matrix out, Matrix left, Matrix right, int64_t depth,
                                     Chore meanwhile = {}) {
  Vec sums[ROWS][VECTORS];
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * VECTORS; i++) {
    sums[i / VECTORS][i % VECTORS] = Vec(0);
    __builtin_prefetch(out.at(i / VECTORS) + i % VECTORS * LANES, 1);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; k++) {
    meanwhile(k);
#pragma GCC unroll 24
    for (int i = 0; i < ROWS * VECTORS; i++) {
      Vec& sum = sums[i / VECTORS][i % VECTORS];
      sum = at::vec::fmadd(Vec(*left.at(i / VECTORS, k)), Vec::loadu(right.at(k) + i % VECTORS * LANES), sum);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < ROWS * VECTORS; i++) {
    float* to = out.at(i / VECTORS) + i % VECTORS * LANES;
    Vec sum = sums[i / VECTORS][i % VECTORS];
    (mode == ADD ? sum + Vec::loadu(to) : sum).store(to);
  }
}

template <int VECTORS>
void multiply_strip(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth) {
  int64_t row = 0;
  for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
    multiply_tile<TILE_ROWS, VECTORS>(mode, out.from(row), left.from(row), right, depth);
  for (; row + 4 <= rows; row += 4) multiply_tile<4, VECTORS>(mode, out.from(row), left.from(row), right, depth);
  for (; row < rows; row++) multiply_tile<1, VECTORS>(mode, out.from(row), left.from(row), right, depth);
}

// (rows, depth) @ (depth, columns). `columns` is a multiple of LANES, and only `left` may be transposed.
void multiply(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns) {
  int64_t column = 0;
  for (; column + TILE_VECTORS * LANES <= columns; column += TILE_VECTORS * LANES)
    multiply_strip<TILE_VECTORS>(mode, out.from(0, column), left, right.from(0, column), rows, depth);
  for (; column + 2 * LANES <= columns; column += 2 * LANES)
    multiply_strip<2>(mode, out.from(0, column), left, right.from(0, column), rows, depth);
  if (column < columns) multiply_strip<1>(mode, out.from(0, column), left, right.from(0, column), rows, depth);
}

// A thread's own matrix. Rows that lie far apart would evict each other from the cache.
struct Scratch : Matrix {
  std::vector<Vec> storage;

  Scratch(int64_t rows, int64_t columns) : Matrix{nullptr, columns}, storage(rows * columns / LANES) {
    data = reinterpret_cast<float*>(storage.data());
  }
  void clear() { std::fill(storage.begin(), storage.end(), Vec(0)); }
  void load(Matrix source, int64_t rows, float factor = 1) {
    for (int64_t row = 0; row < rows; row++)
      for (int64_t column = 0; column < row_stride; column += LANES)
        (Vec::loadu(source.at(row) + column) * Vec(factor)).store(at(row) + column);
  }
};

void transpose(Matrix out, Matrix source, int64_t rows, int64_t columns) {
  at::vec::transpose_mxn<float>(source.data, source.row_stride, out.data, out.row_stride, rows, columns);
}

int64_t whole_vectors(int64_t count) { return (count + LANES - 1) / LANES * LANES; }

}  // namespace
