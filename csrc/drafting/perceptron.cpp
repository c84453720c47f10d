#include "perceptron.h"

#include <algorithm>
#include <cstring>

namespace leadout {

float Perceptron::forward(const float* features, float* scaled, float* __restrict units) const {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  constexpr size_t kBlock = 16;
  const float *mean = weights_.data(), *scale = mean + inputs_, *hidden = scale + inputs_;
  const float *bias = hidden + inputs_ * units_, *out = bias + units_;
  for (size_t i = 0; i < inputs_; ++i) scaled[i] = (features[i] - mean[i]) * scale[i];
  // A block's sums stay in registers.
  size_t first = 0;
  for (; first + kBlock <= units_; first += kBlock) {
    Four sums[kBlock / 4];
    std::memcpy(sums, bias + first, sizeof sums);
    for (size_t i = 0; i < inputs_; ++i) {
      const Four* weights = reinterpret_cast<const Four*>(hidden + i * units_ + first);
      for (size_t v = 0; v < kBlock / 4; ++v) sums[v] += scaled[i] * weights[v];
    }
    std::memcpy(units + first, sums, sizeof sums);
  }
  for (size_t u = first; u < units_; ++u) {
    units[u] = bias[u];
    for (size_t i = 0; i < inputs_; ++i) units[u] += scaled[i] * hidden[i * units_ + u];
  }
  float sum = 0;
  for (size_t u = 0; u < units_; ++u) sum += out[u] * (units[u] = std::max(units[u], 0.0f));
  return sum;
}

float Perceptron::log_odds(const float* features) const {
  float scaled[kMaxInputs], units[kMaxUnits];
  return forward(features, scaled, units);
}

void Perceptron::nudge(const float* features, float step) {
  float scaled[kMaxInputs], units[kMaxUnits], pull[kMaxUnits];
  forward(features, scaled, units);
  float *hidden = weights_.data() + 2 * inputs_, *bias = hidden + inputs_ * units_, *out = bias + units_;
  // No step moves the log-odds by much more than 1, so that strange features cannot make learning diverge.
  float input_squares = 1, effect = 0;
  for (size_t i = 0; i < inputs_; ++i) input_squares += scaled[i] * scaled[i];
  for (size_t u = 0; u < units_; ++u)
    effect += units[u] > 0 ? units[u] * units[u] + out[u] * out[u] * input_squares : 0;
  step /= std::max(1.0f, effect * std::max(step, -step));
  for (size_t u = 0; u < units_; ++u) {
    bias[u] += pull[u] = units[u] > 0 ? step * out[u] : 0;
    out[u] += step * units[u];
  }
  for (size_t i = 0; i < inputs_; ++i)
    for (size_t u = 0; u < units_; ++u) hidden[i * units_ + u] += scaled[i] * pull[u];
}

void Perceptron::add_change(const Perceptron& before, const Perceptron& after, float share) {
  for (size_t i = 0; i < weights_.size(); ++i)
    weights_[i] += share * (after.weights_[i] - before.weights_[i]);
}

}  // namespace leadout
