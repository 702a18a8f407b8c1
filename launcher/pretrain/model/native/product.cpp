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

// A block of the right side, strip after strip, so that a tile reads it in order.
struct RightBlock {
  Scratch strips{BLOCK_DEPTH * BLOCK_COLUMNS / STRIP, STRIP};

  Matrix strip(int64_t column, int64_t depth) const { return {strips.data + column * depth, STRIP}; }
  void load(Matrix right, int64_t depth, int64_t columns) {
    if (right.column_stride != 1) {
      for (int64_t column = 0; column < columns; column += STRIP)
        transpose(strip(column, depth), right.from(0, column).transposed(), std::min(STRIP, columns - column), depth);
      return;
    }
    for (int64_t k = 0; k < depth; k++)
      for (int64_t column = 0; column < columns; column += LANES) {
        __builtin_prefetch(right.at(k + 4, column));
        Vec numbers = Vec::loadu(right.at(k) + column, std::min(LANES, columns - column));
        numbers.store(strip(column / STRIP * STRIP, depth).at(k) + column % STRIP);
      }
  }
};

// One tile's rows of a left side whose rows are contiguous.
struct LeftRows {
  static constexpr int64_t ROWS = TILE_ROWS, STRIDE = BLOCK_DEPTH + CACHE_LINE;
  Scratch copy{ROWS, STRIDE};

  Matrix tile(int64_t) const { return {copy.data, STRIDE}; }
  void load(Matrix left, int64_t rows, int64_t depth) {
    for (int64_t row = 0; row < rows; row++)
      for (int64_t k = 0; k < depth; k += LANES)
        Vec::loadu(left.at(row) + k, std::min(LANES, depth - k)).store(copy.at(row) + k);
  }
};

// Several tiles' rows of a transposed left side: enough to use all of each cache line that is read.
struct LeftColumns {
  static constexpr int64_t TILES = 16, ROWS = TILES * TILE_ROWS, PADDED_ROWS = 8;
  static constexpr int64_t STRIDE = BLOCK_DEPTH * PADDED_ROWS + CACHE_LINE;
  Scratch copy{TILES, STRIDE};

  Matrix tile(int64_t row) const { return {copy.data + row / TILE_ROWS * STRIDE, 1, PADDED_ROWS}; }
  void load(Matrix left, int64_t rows, int64_t depth) {
    for (int64_t k = 0; k < depth; k++) {
      const float* column = left.at(0, k);
      float* to = tile(0).at(0, k);
      int64_t row = 0;
      for (; row + PADDED_ROWS <= rows; row += TILE_ROWS, to += STRIDE)
        std::memcpy(to, column + row, PADDED_ROWS * sizeof(float));
      for (; row < rows; row++) *tile(row).at(row % TILE_ROWS, k) = column[row];
    }
  }
};

// Asks for the left side's next rows, a little before each tile, so that they have arrived when they are loaded.
struct Prefetcher {
  Matrix next;
  int64_t runs, length, runs_per_tile, run = 0;

  Prefetcher(Matrix left, int64_t rows, int64_t depth, int64_t tiles) : next(left), runs(rows), length(depth) {
    if (left.column_stride != 1) next = left.transposed(), std::swap(runs, length);
    runs_per_tile = parts_of(runs, tiles);
  }
  void advance() {
    for (int64_t end = std::min(run + runs_per_tile, runs); run < end; run++)
      for (int64_t i = 0; i < length; i += CACHE_LINE) __builtin_prefetch(next.at(run) + i, 0, 2);
  }
};

// At most a whole tile. Past its rows and columns, the sides hold whatever they held before.
C10_ALWAYS_INLINE void multiply_any_tile(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth,
                                         int64_t columns) {
  if (rows >= TILE_ROWS && columns >= STRIP)
    return multiply_tile<TILE_ROWS, TILE_VECTORS>(mode, out, left, right, depth);
  float whole[TILE_ROWS][STRIP];
  multiply_tile<TILE_ROWS, TILE_VECTORS>(SET, {whole[0], STRIP}, left, right, depth);
  for (int64_t row = 0; row < std::min<int64_t>(TILE_ROWS, rows); row++)
    for (int64_t column = 0; column < std::min(STRIP, columns); column++)
      out.at(row)[column] = whole[row][column] + (mode == ADD ? out.at(row)[column] : 0);
}

template <typename Left>
void multiply_block(Mode mode, Matrix out, Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns) {
  static thread_local Left some_rows;
  static thread_local RightBlock block;
  block.load(right, depth, columns);
  for (int64_t first = 0; first < rows; first += Left::ROWS) {
    int64_t count = std::min(Left::ROWS, rows - first);
    some_rows.load(left.from(first), count, depth);
    int64_t tiles = parts_of(count, TILE_ROWS) * parts_of(columns, STRIP);
    Prefetcher prefetcher(left.from(first + count), std::min(Left::ROWS, rows - first - count), depth, tiles);
    for (int64_t row = 0; row < count; row += TILE_ROWS)
      for (int64_t column = 0; column < columns; column += STRIP) {
        prefetcher.advance();
        multiply_any_tile(mode, out.from(first + row, column), some_rows.tile(row), block.strip(column, depth),
                          count - row, depth, columns - column);
      }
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
