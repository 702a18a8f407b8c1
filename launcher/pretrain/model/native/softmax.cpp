// The softmax of the loss, in fp32. A row stays in the cache from its first pass to its last.
#include <ATen/cpu/vec/functional.h>

#include <cmath>
#include <cstdint>

// Turns each row of `logits` into probabilities, and gives its largest logit and the log of its sum below that.
extern "C" void softmax(float* logits, float* best, float* log_total, int64_t rows, int64_t columns, int64_t threads) {
  using Vec = at::vec::Vectorized<float>;
  auto larger = [](Vec a, Vec b) { return at::vec::maximum(a, b); };
  auto add = [](Vec a, Vec b) { return a + b; };
#pragma omp parallel for num_threads(threads)
  for (int64_t index = 0; index < rows; index++) {
    float* row = logits + index * columns;
    float top = at::vec::reduce_all<float>(larger, row, columns);
    at::vec::map([top](Vec logit) { return (logit - Vec(top)).exp_u20(); }, row, row, columns);
    // exp_u20 loses a NaN, which the trainer has to see.
    float total = std::isfinite(top) ? at::vec::reduce_all<float>(add, row, columns) : NAN;
    at::vec::map([share = 1 / total](Vec weight) { return weight * Vec(share); }, row, row, columns);
    best[index] = top;
    log_total[index] = std::log(total);
  }
}
