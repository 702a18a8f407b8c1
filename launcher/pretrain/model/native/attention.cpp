// Causal attention within documents, in fp32.
//
// Scores are kept transposed, (keys, queries), with one query in each lane of a vector. The softmax then needs no sum
// across lanes, and one small matrix product serves both passes. Each result is made by one thread in a fixed order,
// so the number of threads changes no bit.

namespace {

// The queries, and the keys, that are worked on at a time.
constexpr int64_t BLOCK = 64;

float dot(const float* left, const float* right, int64_t size) {
  return at::vec::map2_reduce_all<float>(std::multiplies<Vec>(), std::plus<Vec>(), left, right, size);
}

// The scores of one key with a vector of queries. Those before the key do not see it.
inline Vec masked(Vec scores, int64_t key, int64_t first_query) {
  return key <= first_query ? scores : Vec::set(scores, Vec(-INFINITY), std::min(key - first_query, LANES));
}

// One head of one document, in tensors of (tokens, heads, dim).
struct Head {
  int64_t first_token, length, index, heads, dim;

  Matrix in(float* tensor) const { return {tensor + (first_token * heads + index) * dim, heads * dim}; }
  // In (tokens, heads).
  float& number(float* tensor, int64_t token) const { return tensor[(first_token + token) * heads + index]; }
};

}  // namespace

// `bounds` has documents + 1 entries, and `dim` is a multiple of LANES.
extern "C" void attention_forward(float* query, float* key, float* value, float* output, float* logsumexp,
                                  int64_t* bounds, int64_t documents, int64_t heads, int64_t dim, float scale,
                                  int64_t threads) {
#pragma omp parallel num_threads(threads)
  {
    Scratch rows(BLOCK, dim), q_t(dim, BLOCK), out_t(dim, BLOCK), scores(BLOCK, BLOCK);
    for (int64_t document = 0; document < documents; document++) {
      int64_t length = bounds[document + 1] - bounds[document];
#pragma omp for collapse(2) schedule(dynamic) nowait
      for (int64_t index = 0; index < heads; index++)
        for (int64_t first = 0; first < length; first += BLOCK) {
          Head head{bounds[document], length, index, heads, dim};
          int64_t queries = std::min(BLOCK, length - first), lanes = whole_vectors(queries);
          float best[BLOCK], total[BLOCK] = {};
          std::fill_n(best, BLOCK, -INFINITY);
          if (queries < lanes) q_t.clear();
          rows.load(head.in(query).from(first), queries, scale);
          transpose(q_t, rows, queries, dim);
          out_t.clear();

          for (int64_t first_key = 0; first_key <= first; first_key += BLOCK) {
            int64_t keys = std::min(BLOCK, length - first_key);
            rows.load(head.in(key).from(first_key), keys);
            multiply(SET, scores, rows, q_t, keys, dim, lanes);
            for (int64_t lane = 0; lane < lanes; lane += LANES) {
              auto score = [&](int64_t k) {
                return masked(Vec::loadu(scores.at(k) + lane), first_key + k, first + lane);
              };
              Vec old_best = Vec::loadu(best + lane), new_best = old_best, sum(0);
              for (int64_t k = 0; k < keys; k++) new_best = at::vec::maximum(new_best, score(k));
              for (int64_t k = 0; k < keys; k++) {
                Vec weight = (score(k) - new_best).exp_u20();
                weight.store(scores.at(k) + lane);
                sum += weight;
              }
              Vec shrink = (old_best - new_best).exp_u20();
              at::vec::fmadd(Vec::loadu(total + lane), shrink, sum).store(total + lane);
              new_best.store(best + lane);
              for (int64_t d = 0; d < dim; d++) (Vec::loadu(out_t.at(d) + lane) * shrink).store(out_t.at(d) + lane);
            }
            rows.load(head.in(value).from(first_key), keys);
            multiply(ADD, out_t, rows.transposed(), scores, dim, keys, lanes);
          }

          for (int64_t lane = 0; lane < lanes; lane += LANES) {
            // exp_u20 loses a NaN, which the trainer has to see. The largest score has kept it.
            Vec share = Vec(1) / Vec::loadu(total + lane) + Vec::loadu(best + lane) * Vec(0);
            for (int64_t d = 0; d < dim; d++) (Vec::loadu(out_t.at(d) + lane) * share).store(out_t.at(d) + lane);
          }
          transpose(head.in(output).from(first), out_t, dim, queries);
          for (int64_t q = 0; q < queries; q++) head.number(logsumexp, first + q) = best[q] + std::log(total[q]);
        }
    }
  }
}

extern "C" void attention_backward(float* query, float* key, float* value, float* output, float* grad_output,
                                   float* grad_query, float* grad_key, float* grad_value, float* logsumexp,
                                   int64_t* bounds, int64_t documents, int64_t heads, int64_t dim, float scale,
                                   int64_t threads) {
#pragma omp parallel num_threads(threads)
  {
    Scratch rows(BLOCK, dim), q(BLOCK, dim), grad_out(BLOCK, dim);
    Scratch q_t(dim, BLOCK), grad_out_t(dim, BLOCK), grad_q_t(dim, BLOCK);
    Scratch probs(BLOCK, BLOCK), grad_scores(BLOCK, BLOCK);
#pragma omp for collapse(2) schedule(dynamic)
    for (int64_t document = 0; document < documents; document++)
      for (int64_t index = 0; index < heads; index++) {
        Head head{bounds[document], bounds[document + 1] - bounds[document], index, heads, dim};
        for (int64_t first = 0; first < head.length; first += BLOCK) {
          int64_t queries = std::min(BLOCK, head.length - first), lanes = whole_vectors(queries);
          if (queries < lanes) {
            q_t.clear();
            grad_out_t.clear();
          }
          q.load(head.in(query).from(first), queries, scale);
          grad_out.load(head.in(grad_output).from(first), queries);
          transpose(q_t, q, queries, dim);
          transpose(grad_out_t, grad_out, queries, dim);
          grad_q_t.clear();
          // For each query, the mean of its probabilities' gradients, weighted by the probabilities.
          float mean[BLOCK] = {}, log_total[BLOCK] = {};
          for (int64_t row = 0; row < queries; row++) {
            mean[row] = dot(grad_out.at(row), head.in(output).at(first + row), dim);
            log_total[row] = head.number(logsumexp, first + row);
          }

          for (int64_t first_key = 0; first_key <= first; first_key += BLOCK) {
            int64_t keys = std::min(BLOCK, head.length - first_key);
            rows.load(head.in(value).from(first_key), keys);
            multiply(SET, grad_scores, rows, grad_out_t, keys, dim, lanes);
            rows.load(head.in(key).from(first_key), keys);
            multiply(SET, probs, rows, q_t, keys, dim, lanes);
            for (int64_t k = 0; k < keys; k++)
              for (int64_t lane = 0; lane < lanes; lane += LANES) {
                Vec score = masked(Vec::loadu(probs.at(k) + lane), first_key + k, first + lane);
                Vec prob = (score - Vec::loadu(log_total + lane)).exp_u20();
                Vec grad_prob = Vec::loadu(grad_scores.at(k) + lane);
                prob.store(probs.at(k) + lane);
                (prob * (grad_prob - Vec::loadu(mean + lane))).store(grad_scores.at(k) + lane);
              }
            Mode mode = first_key == first ? SET : ADD;  // No earlier query has seen these keys.
            multiply(ADD, grad_q_t, rows.transposed(), grad_scores, dim, keys, lanes);
            multiply(mode, head.in(grad_key).from(first_key), grad_scores, q, keys, queries, dim);
            multiply(mode, head.in(grad_value).from(first_key), probs, grad_out, keys, queries, dim);
          }

          grad_q_t.load(grad_q_t, dim, scale);  // In place.
          transpose(head.in(grad_query).from(first), grad_q_t, dim, queries);
        }
      }
  }
}
