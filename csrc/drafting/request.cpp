#include "request.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "evidence.h"

namespace leadout {
namespace {

constexpr size_t kMaxOwnContexts = 1 << 16;  // About 6 MB. Later contexts of a very long reply are not kept.
constexpr size_t kMaxOwnPrecedents = 1 << 14;
constexpr float kScorerRate = 0.0015f, kTrustRate = 0.25f;
constexpr float kLeastTrust = -5, kMostTrust = 1;

}  // namespace

void IndexedText::catch_up() {
  for (size_t next = earlier_.size(); next < tokens_.size(); ++next) {
    const Contexts contexts(tokens().first(next));
    auto& earlier = earlier_.emplace_back();
    for (int level = 0; level < std::min(contexts.levels, kIndexedLevels); ++level)
      earlier[level] = std::exchange(newest_[contexts.hashes[level]], int(next));
    ++uses_[tokens_[next]];
  }
}

void IndexedText::places_after(int level, uint64_t hash, int most, int shift,
                               std::vector<int>& places) const {
  const auto found = newest_.find(hash);
  for (int place = found == newest_.end() ? 0 : found->second; place && most--;
       place = earlier_[place][level])
    places.push_back(place + shift);
}

int IndexedText::uses(int32_t token) const {
  const auto found = uses_.find(token);
  return found == uses_.end() ? 0 : found->second;
}

Expectation Expectation::at(int later) const {
  const float gap = later - position;
  return {recent * std::exp(-0.5f * std::min(gap, 99.0f)), lasting * std::exp(-0.01f * gap), total, later};
}

DraftState::DraftState(Tokens prompt, float temperature, uint64_t seed, const Predictions* shared,
                       std::vector<float> trust)
    : temperature(temperature), seed(seed), trust(std::move(trust)), precedents(kMaxOwnPrecedents) {
  text.append(prompt);
  if (shared) scorer = first_scorer_ = shared->scorer;
}

void DraftState::observe(std::vector<VerifiedRow> rows, SharedLogits logits) {
  const Tokens known = text.tokens();
  constexpr size_t kLongest = kOrders[kPredictionLevels - 1];
  const Tokens tail = known.last(std::min(known.size(), kLongest));
  std::vector<std::vector<int32_t>> texts(rows.size(), {tail.begin(), tail.end()});
  for (size_t index = 0; index < rows.size(); ++index) {
    VerifiedRow& row = rows[index];
    row.position = int(known.size());
    if (index) {
      const VerifiedRow& parent = rows[row.parent];
      (texts[index] = texts[row.parent]).push_back(row.token);
      row.position = parent.position + 1;
      row.plausibility = 0;
      for (const Weighted one : parent.top) row.plausibility += one.token == row.token ? one.probability : 0;
    }
    if (logits.vocab) row.fingerprint.emplace(logits.row(index));
    if (const auto& before = (index ? rows[row.parent] : last_accepted).fingerprint)
      precedents.add(*before, row.token, row.top);
    const Contexts contexts(Tokens(texts[index]).last(std::min(texts[index].size(), kLongest)));
    for (const uint64_t hash : contexts.all()) {
      if (predictions.size() < kMaxOwnContexts || predictions.contains(hash))
        predictions[hash].add(row.top, 1);
    }
  }
  verified_ = std::move(rows), logits_ = std::move(logits);
}

void DraftState::advance(Tokens generated) {
  if (generated.empty()) return;
  const auto child = [](const auto& nodes, size_t parent, int32_t token) {
    const auto is_child = [&](auto& node) { return node.parent == int(parent) && node.token == token; };
    return size_t(std::find_if(nodes.begin(), nodes.end(), is_child) - nodes.begin());
  };
  // Only the accepted path teaches, since a node's probability is conditional on its ancestors being right.
  size_t node = 0, row = 0, last_row = 0;
  for (const int32_t token : generated) {
    const auto before = std::exchange(last_accepted, {}).fingerprint;
    if (node < scored.size()) learn(scored[node], token), node = child(scored, node, token);
    if (row < verified_.size()) {
      last_accepted = verified_[last_row = row];
      if (before && last_accepted.fingerprint) {
        const float distance = before->distance(*last_accepted.fingerprint);
        usual_distance += (usual_distance ? 0.05f : 1) * (distance - usual_distance);
      }
      for (const auto [likely, probability] : last_accepted.top) {
        Expectation& one = expected[likely];
        one = one.at(verified_[row].position);
        one.recent += probability, one.lasting += probability, one.total += probability;
      }
      row = child(verified_, row, token);
    }
  }
  const auto logits = last_accepted.fingerprint ? logits_.row(last_row) : std::span<const float>();
  last_logits.assign(logits.begin(), logits.end());
  text.append(generated);
  rejected.insert(rejected.end(), verified_.begin(), verified_.end());
  std::erase_if(rejected, [&](const VerifiedRow& one) { return one.position < int(text.tokens().size()); });
  verified_.clear(), scored.clear(), logits_ = {};
}

void DraftState::learn(const ScoredNode& node, int32_t answer) {
  const size_t count = node.candidates.size();
  const size_t right =
      std::find(node.candidates.begin(), node.candidates.end(), answer) - node.candidates.begin();
  for (size_t i = 0; i < node.history.size(); ++i) {
    const float error = (i == right) - node.history[i];
    if (std::abs(error) > 0.005f) scorer->nudge(&node.features[i * kHistoryFeatures], kScorerRate * error);
  }
  const bool copied = right < node.history.size() && is_copy(&node.features[right * kHistoryFeatures]);
  copying += 0.1f * (copied - copying);

  if (node.by_source.empty()) return;
  float pooled = 1e-9f;
  for (size_t source = 0; right < count && source < trust.size(); ++source)
    pooled += node.by_source[source * count + right];
  for (size_t source = 0; source < trust.size(); ++source) {
    // The gradient of the log-likelihood: its part in the answer, less what it staked.
    float gradient = right < count ? node.by_source[source * count + right] / pooled : 0;
    for (size_t i = 0; i < count; ++i) gradient -= node.by_source[source * count + i];
    trust[source] = std::clamp(trust[source] + kTrustRate * gradient, kLeastTrust, kMostTrust);
  }
}

void DraftState::teach(Predictions& shared, float share) const {
  for (const auto& [hash, prediction] : predictions) shared.add(hash, prediction);
  for (const auto& [token, expectation] : expected) shared.add_mass(token, expectation.total);
  shared.precedents.add(precedents);
  if (scorer) shared.scorer.add_change(*first_scorer_, *scorer, share);
}

}  // namespace leadout
