// What the target expected after each row that it verified, accepted or not: by context, and row by row.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "ngrams.h"
#include "perceptron.h"

namespace leadout {

constexpr int kTop = 10;
// Predictions are kept for the shortest few of kOrders.
constexpr int kPredictionLevels = 4;

struct Weighted {
  int32_t token;
  float probability;
};
using Top = std::array<Weighted, kTop>;

// The likeliest tokens, with probabilities that sum to 1 over them. All are 0 if the logits are not finite.
Top likeliest(std::span<const float> logits);

// The running mean of the rows that shared a context, cut to its likeliest tokens.
struct alignas(32) Prediction {
  static constexpr int kFollowers = 7, kMaxRows = 24;
  struct Follower {
    uint32_t token : 20, root : 12;  // The probability's square root, which is finer near zero.
    static Follower of(Weighted one);
    float root_probability() const { return root / 4095.0f; }
    float probability() const { return root_probability() * root_probability(); }
  };

  void add(std::span<const Weighted> mean, int more_rows);
  void add(const Prediction& other);

  uint32_t check : 24 = 0, rows : 8 = 0;
  Follower followers[kFollowers] = {};
};

// A few of a row's logits, less their mean. They are a projection of its hidden state, which all backends
// give.
struct Fingerprint {
  static constexpr size_t kSize = 64;

  explicit Fingerprint(std::span<const float> logits);
  // Squared.
  float distance(const Fingerprint& other) const;

  std::array<int8_t, kSize> values{};
  float mean = 0;
};

struct Precedent {
  Fingerprint before;  // Of the row that its token followed.
  int32_t token;
  uint32_t gap;  // Back to the last one with the same token, or 0.
  Prediction::Follower followers[Prediction::kFollowers];
};

// The newest verified rows, one by one, to find where the target met the same token in a like state.
class Precedents {
 public:
  struct Match {
    const Precedent* precedent;
    float distance;
  };

  explicit Precedents(size_t capacity) : capacity_(capacity) {}

  void add(const Fingerprint& before, int32_t token, const Top& top);
  void add(const Precedents& others);
  // The nearest first, among the newest few dozen with this token.
  std::vector<Match> nearest(const Fingerprint& before, int32_t token) const;

 private:
  void add(Precedent precedent);

  size_t capacity_;
  uint64_t added_ = 0;
  std::vector<Precedent> ring_;
  std::unordered_map<int32_t, uint64_t> newest_;
};

// What outlasts a request: a table of fixed size in which the rarest contexts make room, and the scorer.
class Predictions {
 public:
  Predictions(size_t contexts, const Perceptron& prior)
      : scorer(prior),
        precedents(std::max<size_t>(contexts / 4, 1)),
        slots_(contexts / kWays * kWays + kWays),
        mass_(kBuckets) {}

  const Prediction* find(uint64_t hash) const;
  void prefetch(uint64_t hash) const { __builtin_prefetch(&slots_[first_way(hash)]); }
  void add(uint64_t hash, const Prediction& prediction);

  // A token's probability after any context, and the tokens for which that is highest.
  float frequency(int32_t token) const { return mass_[token % kBuckets] / (total_mass_ + 1); }
  std::span<const int32_t> commonest() const { return commonest_; }
  void add_mass(int32_t token, float mass);

  Perceptron scorer;
  Precedents precedents;

 private:
  static constexpr size_t kWays = 2, kBuckets = 1 << 17, kCommonest = 5;
  size_t first_way(uint64_t hash) const { return ((hash >> 32) * (slots_.size() / kWays) >> 32) * kWays; }

  std::vector<Prediction> slots_;
  std::vector<float> mass_;
  std::vector<int32_t> commonest_;
  float total_mass_ = 0;
};

}  // namespace leadout
