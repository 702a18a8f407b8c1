// The product of two matrices in fp32, either of which may be transposed.
//
// The usual libraries are tuned for large square matrices. A small model's are narrow, and one in three products has a
// transposed left side; this kernel keeps its rate on those. A block of the right side stays in the L2 cache while the
// left side passes it, a few rows at a time. Each result is summed in a fixed order, whatever the number of threads.
#include <cstring>

namespace {

// The columns of a tile.
constexpr int64_t STRIP = TILE_VECTORS * LANES;
// A block of the right side takes half of an L2 cache: of 1 MB with AVX-512, and of 512 kB with AVX2.
constexpr int64_t BLOCK_DEPTH = 256, BLOCK_COLUMNS = LANES == 16 ? 512 : 256;
constexpr int64_t CACHE_LINE = 16;

int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

// The size of each of `parts` nearly equal parts, as a multiple of `unit`.
int64_t even_part(int64_t size, int64_t parts, int64_t unit) { return parts_of(parts_of(size, parts), unit) * unit; }

// A block of the right side, in strips. They are copied one after the other, so that a tile reads its own in order.
struct RightBlock {
  Scratch copy{BLOCK_DEPTH * BLOCK_COLUMNS / STRIP, STRIP};
  Matrix first_strip;
  int64_t column_stride;

  Matrix strip(int64_t column) const { return {first_strip.data + column * column_stride, first_strip.row_stride}; }
  void load(Matrix right, int64_t depth, int64_t columns) {
    // The copy gains nothing where the block spans less than the cache, and a strip is several cache lines wide.
    bool is_compact = right.row_stride < 2 * BLOCK_COLUMNS && right.row_stride % CACHE_LINE == 0;
    if (right.column_stride == 1 && is_compact && STRIP > CACHE_LINE && columns % STRIP == 0) {
      first_strip = right, column_stride = 1;
      return;
    }
    first_strip = copy, column_stride = depth;
    if (right.column_stride != 1) {
      for (int64_t column = 0; column < columns; column += STRIP)
        transpose(strip(column), right.from(0, column).transposed(), std::min(STRIP, columns - column), depth);
      return;
    }
    for (int64_t k = 0; k < depth; k++)
      for (int64_t column = 0; column < columns; column += LANES) {
        __builtin_prefetch(right.at(k + 4, column));
        Vec numbers = Vec::loadu(right.at(k) + column, std::min(LANES, columns - column));
        numbers.store(strip(column / STRIP * STRIP).at(k) + column % STRIP);
      }
  }
};

// The two kinds of left side. Of the tile whose first row is at `left`, `fetcher` gives the chore that gets it ready
// during the tile before, which needs FETCHED_ROWS to be there. `tile` then gives it, or else copies its `rows`.
constexpr int64_t FETCHED_ROWS = 8;

// Its rows are contiguous, and are read where they lie.
struct LeftRows {
  Scratch copy{TILE_ROWS, BLOCK_DEPTH};

  auto fetcher(Matrix left) const {
    return [=](int64_t k) {
      if (k % 2 == 0) __builtin_prefetch(left.at(k / 2 % FETCHED_ROWS) + k / CACHE_LINE * CACHE_LINE, 0, 2);
    };
  }
  Matrix tile(Matrix left, int64_t rows, int64_t depth, bool) {
    if (rows >= TILE_ROWS) return {left.data, left.row_stride};
    for (int64_t row = 0; row < rows; row++) std::copy_n(left.at(row), depth, copy.at(row));
    return {copy.data, BLOCK_DEPTH};
  }
};

// It is transposed, so a tile has a few numbers in each of many cache lines. They are gathered.
struct LeftColumns {
  Scratch copies{2, BLOCK_DEPTH * FETCHED_ROWS};
  float *current = copies.at(0), *next = copies.at(1);

  auto fetcher(Matrix left) const {
    return [=, to = next](int64_t k) {
      std::memcpy(to + k * FETCHED_ROWS, left.at(0, k), FETCHED_ROWS * sizeof(float));
      __builtin_prefetch(left.at(0, k) + 2 * CACHE_LINE, 0, 2);
    };
  }
  Matrix tile(Matrix left, int64_t rows, int64_t depth, bool is_fetched) {
    std::swap(current, next);
    for (int64_t k = 0; k < depth && !is_fetched; k++) {
      __builtin_prefetch(left.at(0, k) + CACHE_LINE, 0, 2);
      for (int64_t row = 0; row < std::min<int64_t>(rows, TILE_ROWS); row++)
        current[k * FETCHED_ROWS + row] = *left.at(row, k);
    }
    return {current, 1, FETCHED_ROWS};
  }
};

// Less than a whole tile, with no more vectors than its columns need: an adapter's products have no other tiles. Past
// its rows and columns, the copies of the sides hold whatever they held before.
template <int VECTORS, typename Chore>
void multiply_edge(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns,
                   Chore meanwhile) {
  if constexpr (VECTORS > 1)
    if (columns <= VECTORS / 2 * LANES)
      return multiply_edge<VECTORS / 2>(mode, out, left, right, rows, depth, columns, meanwhile);
  float whole[TILE_ROWS][STRIP];
  multiply_tile<TILE_ROWS, VECTORS>(SET, {whole[0], STRIP}, left, right, depth, meanwhile);
  for (int64_t row = 0; row < std::min<int64_t>(TILE_ROWS, rows); row++)
    for (int64_t column = 0; column < std::min(STRIP, columns); column += LANES) {
      int64_t count = std::min(LANES, columns - column);
      Vec sum = Vec::loadu(whole[row] + column);
      (mode == ADD ? sum + Vec::loadu(out.at(row) + column, count) : sum).store(out.at(row) + column, count);
    }
}

template <typename Chore = Nothing>
C10_ALWAYS_INLINE void multiply_any_tile(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth,
                                         int64_t columns, Chore meanwhile = {}) {
  if (rows >= TILE_ROWS && columns >= STRIP)
    multiply_tile<TILE_ROWS, TILE_VECTORS>(mode, out, left, right, depth, meanwhile);
  else
    multiply_edge<TILE_VECTORS>(mode, out, left, right, rows, depth, columns, meanwhile);
}

template <typename Left>
void multiply_block(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns) {
  static thread_local Left tiles;
  static thread_local RightBlock block;
  block.load(right, depth, columns);
  bool is_fetched = false;
  for (int64_t row = 0; row < rows; row += TILE_ROWS) {
    Matrix tile = tiles.tile(left.from(row), rows - row, depth, is_fetched);
    is_fetched = row + TILE_ROWS + FETCHED_ROWS <= rows;
    if (is_fetched)
      multiply_any_tile(mode, out.from(row), tile, block.strip(0), rows - row, depth, columns,
                        tiles.fetcher(left.from(row + TILE_ROWS)));
    for (int64_t column = is_fetched ? STRIP : 0; column < columns; column += STRIP)
      multiply_any_tile(mode, out.from(row, column), tile, block.strip(column), rows - row, depth, columns - column);
  }
}

void multiply_share(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns) {
  auto multiply_with = left.column_stride == 1 ? multiply_block<LeftRows> : multiply_block<LeftColumns>;
  int64_t column_step = even_part(columns, parts_of(columns, BLOCK_COLUMNS), STRIP);
  int64_t depth_step = even_part(depth, parts_of(depth, BLOCK_DEPTH), CACHE_LINE);
  for (int64_t column = 0; column < columns; column += column_step)
    for (int64_t k = 0; k < depth; k += depth_step)
      multiply_with(k ? ADD : mode, out.from(0, column), left.from(0, k), right.from(k, column), rows,
                    std::min(depth_step, depth - k), std::min(column_step, columns - column));
}

// How much of the result each thread makes.
struct Share {
  int64_t rows, columns;

  // Loading a number takes as long as about 16 of the products that use it.
  int64_t cost() const { return rows * columns + 16 * (columns + rows * parts_of(columns, BLOCK_COLUMNS)); }
  static Share cheapest(int64_t rows, int64_t columns, int64_t threads) {
    Share best{rows, columns};
    for (int64_t down = 1; down <= threads; down++) {
      Share one{even_part(rows, down, TILE_ROWS), even_part(columns, threads / down, STRIP)};
      if (one.cost() < best.cost()) best = one;
    }
    return best;
  }
};

}  // namespace

// (rows, depth) @ (depth, columns), none of them 0. `strides` has two for each matrix, of which one is 1: for `out`,
// the second.
extern "C" void product(float* out, float* left, float* right, int64_t* strides, int64_t rows, int64_t depth,
                        int64_t columns, int64_t adds, int64_t threads) {
  Matrix whole_out{out, strides[0]};
  Matrix whole_left{left, strides[2], strides[3]}, whole_right{right, strides[4], strides[5]};
  Share share = Share::cheapest(rows, columns, threads);
#pragma omp parallel for collapse(2) num_threads(threads)
  for (int64_t row = 0; row < rows; row += share.rows)
    for (int64_t column = 0; column < columns; column += share.columns)
      multiply_share(adds ? ADD : SET, whole_out.from(row, column), whole_left.from(row), whole_right.from(0, column),
                     std::min(share.rows, rows - row), depth, std::min(share.columns, columns - column));
}
