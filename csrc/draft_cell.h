// The arithmetic of the recurrent draft network, which drafters/recurrent.py describes. Between two passes
// every cache is cold, and each NumPy call that this replaces would cost about as much as a product.
#pragma once

#include "layers/layer.h"

namespace leadout {

struct DraftCell {
  Weights mean, scale;  // [tap][hidden]
  Linear fc, embedding;
  std::vector<Mlp> layers;
  Linear head, carry;
  float epsilon;

  int hidden() const { return embedding.matrix.columns; }
  int width() const { return carry.matrix.rows; }
  void check() const;

  // From taps as [row][tap][hidden] to each row's state.
  void start(CpuBackend& processor, const float* taps, int rows, float* states) const;
  // Each row's state takes in a token's embedding. In place of the logit of all other tokens, which is
  // the last, come the log-odds of the rest against them.
  void step(CpuBackend& processor, const float* embeddings, int rows, float* states, float* logits) const;
};

}  // namespace leadout
