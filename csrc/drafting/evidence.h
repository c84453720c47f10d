// What history knows of the tokens that might follow one node of a draft tree.
#pragma once

#include "request.h"

namespace leadout {

constexpr int kHistoryCandidates = 10;

// From counts. Bundles' scorers were fitted on these, so their order and meaning are part of that format.
struct CountEvidence {
  float probability;  // By back-off, from past replies and the request's text together.
  float log_probability;
  float log_past;    // The same from past replies alone,
  float log_own;     // and from the request's text alone.
  float past_order;  // log(1 + length) of the longest context that it followed in past replies,
  float past_count;  // and log(1 + how often).
  float own_order;   // Likewise in the request's text.
  float own_count;
  float own_likeness;  // How much of the recent context recurs before it there, gaps allowed.
  float own_recency;   // log(1 + distance) to that place.
  float own_uses;      // log(1 + times that it occurs there at all).
  // The same for every candidate: the best that any of them has.
  float best_past_order, best_past_total, best_own_order, best_own_likeness, best_probability;
};

// The input of history's own scorer. After any change here, its first weights must be fitted anew.
struct Evidence {
  CountEvidence counts;
  // [past requests, this one][level]: the root of its mean probability after the context, and log(1 + rows).
  float predicted[2][kPredictionLevels], rows[2][kPredictionLevels];
  float interpolated, log_interpolated, best_interpolated;
  // [after another token, after the same one]: the like of rejected rows that stood at this very position.
  float aligned[2], aligned_weight[2];
  // [past requests, this one]: the like of the nearest precedents, and how near they are. At the root only.
  float precedent[2], precedent_likeness[2];
  // Its logit in the last accepted row, above their mean. What is about to be said shows there already.
  float foreseen;
  float recently_expected, log_long_expected, log_frequency;
  float log_promise, best_promise;
  float log_depth, temperature, repeats_last, copying;
};

constexpr size_t kCountFeatures = sizeof(CountEvidence) / sizeof(float);
constexpr size_t kHistoryFeatures = sizeof(Evidence) / sizeof(float);

// Whether the candidate with these features continues a phrase that the request's text already has.
bool is_copy(const float* features);

struct History {
  const NgramTable& counts;
  const Predictions& predictions;
};

class Survey {
 public:
  // `branch` holds the draft tokens from the root to the node. The text's index must have caught up.
  Survey(const History& history, const DraftState& state, Tokens branch);

  // The most promising first.
  std::vector<int32_t> candidates(size_t limit) const;
  // Writes kHistoryFeatures numbers, for any token.
  void describe(int32_t token, float* features) const;

 private:
  using Counts = std::array<float, kLevels>;
  struct Tally {
    Counts past{}, own{};
    float predicted[2][kPredictionLevels] = {}, aligned[2] = {}, precedent[2] = {};
    int match = 0, distance = 0;
    float likeness = 0, probability = 0, interpolated = 0, promise = 0, priority = 0;
  };
  struct BackOff {
    float past_weight, own_weight;
    Counts totals{}, reserves{};
    float count(const Tally& tally, int level) const;
    float probability(const Tally& tally) const;
  };

  Tally& tally_of(int32_t token);
  void read_counts(const Contexts& contexts);
  void search_text(Tokens tail, const Contexts& contexts);
  void read_predictions(const Contexts& contexts);
  void read_rejected_rows(int32_t last);
  void read_precedents();
  float foreseen(int32_t token) const;
  void weigh();

  const History& history_;
  const DraftState& state_;
  std::vector<int32_t> branch_, tokens_;
  std::vector<Tally> tallies_;
  Counts past_totals_{};
  float rows_[2][kPredictionLevels] = {}, aligned_weights_[2] = {};
  BackOff both_, past_, own_;
  Evidence shared_{};
  int32_t last_;
};

}  // namespace leadout
