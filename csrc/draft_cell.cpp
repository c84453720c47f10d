#include "draft_cell.h"

namespace leadout {

void DraftCell::check() const {
  require(!mean.empty() && mean.size() % hidden() == 0 && scale.size() == mean.size() && head.matrix.rows > 1,
          "the cell's taps or head have the wrong size");
  check_shape(fc, width(), mean.size());
  check_shape(embedding, width(), hidden());
  for (const Mlp& mlp : layers) check_shape(mlp, width(), 1);
  check_shape(head, head.matrix.rows, width());
  check_shape(carry, width(), width());
}

void DraftCell::start(CpuBackend& processor, const float* taps, int rows, float* states) const {
  const Weights ones(hidden(), 1);
  Weights x(rows * mean.size());
  for (size_t at = 0; at < x.size(); at += hidden())
    processor.kernels.rms_norm(taps + at, ones.data(), hidden(), epsilon, &x[at]);
  for (size_t at = 0; at < x.size(); at += mean.size()) {
    for (size_t i = 0; i < mean.size(); ++i) x[at + i] = (x[at + i] - mean[i]) * scale[i];
  }
  processor.multiply({x.data(), rows, int(mean.size())}, {{&fc, states}});
}

void DraftCell::step(CpuBackend& processor, const float* embeddings, int rows, float* states,
                     float* logits) const {
  const Weights ones(width(), 1);
  Weights x(states, states + size_t(rows) * width()), inner;
  const Input normalised{x.data(), rows, width(), ones.data(), epsilon};
  processor.multiply({embeddings, rows, hidden()},
                     {{.linear = &embedding, .out = x.data(), .accumulate = true}});
  for (const Mlp& mlp : layers) {
    inner.resize(size_t(rows) * mlp.up.matrix.rows);
    processor.multiply(normalised, {{&mlp.up, inner.data(), &mlp.gate}});
    processor.multiply({inner.data(), rows, mlp.up.matrix.rows},
                       {{.linear = &mlp.down, .out = x.data(), .accumulate = true}});
  }
  processor.multiply(normalised, {{&head, logits}, {&carry, states}});
  const int known = head.matrix.rows - 1;
  for (int row = 0; row < rows; ++row, logits += known + 1)
    logits[known] = processor.kernels.log_sum_exp(logits, known) - logits[known];
}

}  // namespace leadout
