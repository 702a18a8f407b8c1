// The softmax of the loss, in fp32. A row stays in the cache from its first pass to its last.

namespace {

// In several runs side by side, since each comparison has to wait for the last of its own run.
float largest(const float* row, int64_t columns) {
  auto larger = [](Vec a, Vec b) { return at::vec::maximum(a, b); };
  if (columns < 4 * LANES) return at::vec::reduce_all<float>(larger, row, columns);
  Vec tops[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  for (int64_t column = 0; column < columns; column += 4 * LANES) {
    const float* logits = row + std::min(column, columns - 4 * LANES);  // The last may overlap those before.
    for (int run = 0; run < 4; run++) tops[run] = larger(tops[run], Vec::loadu(logits + run * LANES));
  }
  return at::vec::vec_reduce_all<float>(larger, larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
}

// Turns each logit into exp(logit - top), and gives their sum. Meanwhile it fetches the next row from memory.
float exponentiate(float* row, int64_t columns, float top) {
  Vec sum(0);
  auto add = [&](float* logits, int64_t count) {
    Vec weights = (Vec::loadu(logits, count) - Vec(top)).exp_u20();
    weights.store(logits, count);
    sum = Vec::set(sum, sum + weights, count);
  };
  int64_t column = 0;
  for (; column + LANES <= columns; column += LANES) {
    __builtin_prefetch(row + columns + column, 0, 2);
    add(row + column, LANES);
  }
  if (column < columns) add(row + column, columns - column);
  return at::vec::vec_reduce_all<float>(std::plus<Vec>(), sum);
}

}  // namespace

// Turns each row of `logits` into probabilities, and gives its largest logit and the log of its sum below that.
extern "C" void softmax(float* logits, float* best, float* log_total, int64_t rows, int64_t columns, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t index = 0; index < rows; index++) {
    float* row = logits + index * columns;
    float top = largest(row, columns);
    // exp_u20 loses a NaN, which the trainer has to see.
    float total = std::isfinite(top) ? exponentiate(row, columns, top) : NAN;
    at::vec::map([share = 1 / total](Vec weight) { return weight * Vec(share); }, row, row, columns);
    best[index] = top;
    log_total[index] = std::log(total);
  }
}
