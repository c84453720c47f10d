// All that drafting knows of one request. None of it reaches another until `teach` is called.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "predictions.h"

namespace leadout {

// A text with an index of its contexts, so that no search reads all of it.
class IndexedText {
 public:
  Tokens tokens() const { return tokens_; }
  void append(Tokens tokens) { tokens_.insert(tokens_.end(), tokens.begin(), tokens.end()); }
  // Indexing waits until a draft is wanted.
  void catch_up();

  // Adds the newest `most` positions that follow the context with this hash, each moved by `shift`.
  void places_after(int level, uint64_t hash, int most, int shift, std::vector<int>& places) const;
  int uses(int32_t token) const;

  static constexpr int kIndexedLevels = 5;

 private:
  std::vector<int32_t> tokens_;
  std::unordered_map<uint64_t, int> newest_;
  std::vector<std::array<int, kIndexedLevels>> earlier_;  // For each position. 0 ends a chain.
  std::unordered_map<int32_t, int> uses_;
};

// A row of a verified tree.
struct VerifiedRow {
  int32_t token;
  int parent;
  Top top;
  std::optional<Fingerprint> fingerprint = {};
  int position = 0;        // Of the token that it predicts.
  float plausibility = 1;  // Of its own token, by its parent's row.
};

// How much probability the rows of the accepted text gave a token.
struct Expectation {
  float recent = 0, lasting = 0, total = 0;
  int position = 0;
  Expectation at(int later) const;
};

// A node of the latest draft tree whose children were scored, kept to learn from what really follows.
struct ScoredNode {
  int parent;
  int32_t token;
  std::vector<int32_t> candidates = {};  // History's come first.
  std::vector<float> features = {};      // Of history's candidates.
  std::vector<float> history = {};       // Their probabilities, by history alone.
  std::vector<float> by_source = {};     // [source, candidate]: its part of the pooled probability.
};

// Of all the rows of a tree, or empty where only their likeliest tokens are known.
struct SharedLogits {
  std::shared_ptr<const float> values;
  size_t vocab = 0;
  std::span<const float> row(size_t index) const { return {values.get() + index * vocab, vocab}; }
};

struct DraftState {
  // `trust` has the logarithm of each source's weight in the pool, history's first.
  DraftState(Tokens prompt, float temperature, uint64_t seed, const Predictions* shared,
             std::vector<float> trust);

  // Takes a verified tree, whose first row is the newest token, before the text advances along it.
  void observe(std::vector<VerifiedRow> rows, SharedLogits logits);
  void advance(Tokens generated);
  // `share` is how much of the scorer's change to pass on.
  void teach(Predictions& shared, float share) const;

  IndexedText text;
  float temperature;
  uint64_t seed;
  std::vector<float> trust;
  std::optional<Perceptron> scorer;
  std::unordered_map<uint64_t, Prediction> predictions;
  std::unordered_map<int32_t, Expectation> expected;
  std::vector<VerifiedRow> rejected;  // Those that predict a position which is still to come.
  Precedents precedents;
  // The row that chose the newest token. Without its fingerprint, the logits are empty.
  VerifiedRow last_accepted = {};
  std::vector<float> last_logits;
  float usual_distance = 0;  // Between the fingerprints of successive rows.
  std::vector<ScoredNode> scored;
  float copying = 0;  // The recent share of tokens that repeated a phrase of the text.

 private:
  void learn(const ScoredNode& node, int32_t answer);

  std::optional<Perceptron> first_scorer_;
  std::vector<VerifiedRow> verified_;
  SharedLogits logits_;
};

}  // namespace leadout
