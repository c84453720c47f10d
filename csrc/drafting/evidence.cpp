#include "evidence.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numeric>

namespace leadout {
namespace {

constexpr int kLongestMatch = 24;
// How many earlier places are looked at for each indexed context, so that a long text costs no more.
constexpr std::array<int, IndexedText::kIndexedLevels> kMostPlaces = {32, 16, 8, 8, 8};
constexpr float kOwnWeight = 3;  // A repeat within the request says more than one in past replies.
constexpr float kNovelty = 2;    // Counts held back, for each distinct follower, for shorter contexts.
constexpr float kFloor = 1e-4f;
constexpr int kRunnersUp = 5;
constexpr float kSharpness = 12;  // How fast a precedent's vote falls with its distance, in usual ones.
constexpr float kUsualLead = 8;   // Of a candidate's logit in the row before, over the mean.

float log_count(float count) { return count > 0 ? std::log(1 + count) : 0; }

}  // namespace

bool is_copy(const float* features) {
  return features[offsetof(CountEvidence, own_order) / sizeof(float)] > log_count(1.5f);
}

float Survey::BackOff::count(const Tally& tally, int level) const {
  return past_weight * tally.past[level] + own_weight * tally.own[level];
}

// Witten-Bell interpolation, from the shortest context to the longest.
float Survey::BackOff::probability(const Tally& tally) const {
  float result = 0;
  for (int level = 0; level < kLevels; ++level) {
    if (totals[level] > 0)
      result = (count(tally, level) + reserves[level] * result) / (totals[level] + reserves[level]);
  }
  return result;
}

Survey::Survey(const History& history, const DraftState& state, Tokens branch)
    : history_(history),
      state_(state),
      branch_(branch.begin(), branch.end()),
      both_{1, kOwnWeight},
      past_{1, 0},
      own_{0, kOwnWeight} {
  const Tokens known = state.text.tokens();
  std::vector<int32_t> tail(known.end() - std::min<size_t>(known.size(), kLongestMatch), known.end());
  tail.insert(tail.end(), branch.begin(), branch.end());
  last_ = tail.back();
  const Contexts contexts(tail);
  for (const uint64_t hash : contexts.all())
    history.counts.prefetch(hash), history.predictions.prefetch(hash);
  tallies_.reserve(64), tokens_.reserve(64);

  search_text(tail, contexts);
  read_rejected_rows(last_);
  read_counts(contexts);
  read_predictions(contexts);
  if (branch.empty()) read_precedents();
  weigh();
  shared_.log_depth = log_count(branch.size());
  shared_.temperature = std::min(state.temperature, 1.0f);
  shared_.copying = state.copying;
}

Survey::Tally& Survey::tally_of(int32_t token) {
  const size_t index = std::find(tokens_.begin(), tokens_.end(), token) - tokens_.begin();
  if (index == tokens_.size()) tokens_.push_back(token), tallies_.emplace_back();
  return tallies_[index];
}

void Survey::read_counts(const Contexts& contexts) {
  for (int level = 0; level < contexts.levels; ++level) {
    const auto* slot = history_.counts.find(contexts.hashes[level]);
    if (!slot) continue;
    past_totals_[level] = float(slot->total);
    shared_.counts.best_past_order = log_count(kOrders[level]);
    shared_.counts.best_past_total = log_count(past_totals_[level]);
    for (const auto follower : slot->followers) {
      if (follower.count) tally_of(follower.token).past[level] = follower.count;
    }
  }
}

// Tallies what followed each earlier place that resembles the end of the text and the branch.
void Survey::search_text(Tokens tail, const Contexts& contexts) {
  const Tokens known = state_.text.tokens();
  const int size = int(known.size()), end = size + int(branch_.size());
  std::vector<int> places(branch_.size());
  std::iota(places.begin(), places.end(), size);
  for (int level = 0; level < std::min(contexts.levels, IndexedText::kIndexedLevels); ++level)
    state_.text.places_after(level, contexts.hashes[level], kMostPlaces[level], 0, places);
  // And those that match but for the last token.
  if (const Contexts before(tail.first(tail.size() - 1)); before.levels > 1)
    state_.text.places_after(1, before.hashes[1], kMostPlaces[1], 1, places);
  std::sort(places.begin(), places.end(), std::greater());
  places.erase(std::unique(places.begin(), places.end()), places.end());

  const auto at = [&](int place) { return place < size ? known[place] : branch_[place - size]; };
  for (const int next : places) {
    const auto same = [&](int back) { return back <= next && at(next - back) == tail[tail.size() - back]; };
    if (next >= end || (!same(1) && !(same(2) && same(3)))) continue;
    Tally& tally = tally_of(at(next));
    int match = 0;
    while (match < kLongestMatch && same(match + 1)) ++match;
    for (int level = 0; level < kLevels && kOrders[level] <= match; ++level) ++tally.own[level];
    tally.match = std::max(tally.match, match);
    float likeness = 0, weight = 0.5f;
    for (int back = 1; back <= 12; ++back, weight *= 0.8f) likeness += same(back) ? weight : 0;
    if (likeness > tally.likeness) tally.likeness = likeness, tally.distance = end - next;
  }
}

void Survey::read_predictions(const Contexts& contexts) {
  for (int level = 0; level < std::min(contexts.levels, kPredictionLevels); ++level) {
    const auto own = state_.predictions.find(contexts.hashes[level]);
    const Prediction* found[] = {history_.predictions.find(contexts.hashes[level]),
                                 own == state_.predictions.end() ? nullptr : &own->second};
    for (int whose = 0; whose < 2; ++whose) {
      if (!found[whose]) continue;
      shared_.rows[whose][level] = log_count(rows_[whose][level] = found[whose]->rows);
      for (const auto follower : found[whose]->followers) {
        if (follower.root) tally_of(follower.token).predicted[whose][level] = follower.root_probability();
      }
    }
  }
  for (const int32_t token : history_.predictions.commonest()) tally_of(token);
}

// A wrong draft token is often a synonym of the right one, and then the same thing follows both.
void Survey::read_rejected_rows(int32_t last) {
  const int position = int(state_.text.tokens().size() + branch_.size());
  for (const VerifiedRow& row : state_.rejected) {
    if (row.position != position) continue;
    const bool same = row.token == last;
    const float weight = row.plausibility + 0.02f;
    aligned_weights_[same] += weight;
    for (const auto [token, probability] : row.top) {
      if (probability > 0.01f) tally_of(token).aligned[same] += weight * probability;
    }
  }
  for (int same = 0; same < 2; ++same) shared_.aligned_weight[same] = std::sqrt(aligned_weights_[same]);
  // What came second at the last position often comes first at this one.
  for (const auto [token, probability] : std::span(state_.last_accepted.top).first(kRunnersUp)) {
    if (branch_.empty() && probability > 0.01f && token != last) tally_of(token).promise = 0.2f * probability;
  }
}

void Survey::read_precedents() {
  if (!state_.last_accepted.fingerprint || !state_.usual_distance) return;
  const Precedents* both[] = {&history_.predictions.precedents, &state_.precedents};
  for (int whose = 0; whose < 2; ++whose) {
    const auto matches = both[whose]->nearest(*state_.last_accepted.fingerprint, last_);
    if (matches.empty()) continue;
    const auto weight = [&](const Precedents::Match& match) {
      return std::exp(kSharpness * (matches[0].distance - match.distance) / state_.usual_distance);
    };
    float total = 0;
    for (const auto& match : matches) total += weight(match);
    for (const auto& match : matches) {
      const float share = weight(match) / total;
      for (const auto follower : match.precedent->followers) {
        const float vote = share * follower.probability();
        if (vote > 0.002f) tally_of(follower.token).precedent[whose] += vote;
      }
    }
    shared_.precedent_likeness[whose] = std::exp(-2 * matches[0].distance / state_.usual_distance);
  }
}

float Survey::foreseen(int32_t token) const {
  if (size_t(token) >= state_.last_logits.size()) return 0;
  const float lead = (state_.last_logits[token] - state_.last_accepted.fingerprint->mean) / kUsualLead;
  return std::isnan(lead) ? 0 : (std::clamp(lead, -1.0f, 2.5f) - 1) / (1 + 0.5f * branch_.size());
}

void Survey::weigh() {
  for (BackOff* back_off : {&both_, &past_, &own_}) {
    for (int level = 0; level < kLevels; ++level) {
      back_off->totals[level] = back_off->past_weight * past_totals_[level];
      for (const Tally& tally : tallies_) {
        back_off->totals[level] += back_off->own_weight * tally.own[level];
        back_off->reserves[level] += back_off->count(tally, level) > 0 ? kNovelty : 0;
      }
    }
  }
  int best_match = 0;
  for (size_t index = 0; index < tallies_.size(); ++index) {
    Tally& tally = tallies_[index];
    tally.probability = both_.probability(tally);
    tally.interpolated = history_.predictions.frequency(tokens_[index]);
    for (int level = 0; level < kPredictionLevels; ++level) {
      const float past = std::min(rows_[0][level], 4.0f), own = 2 * std::min(rows_[1][level], 2.0f);
      const float past_root = tally.predicted[0][level], own_root = tally.predicted[1][level];
      tally.interpolated =
          (past * past_root * past_root + own * own_root * own_root + tally.interpolated) / (past + own + 1);
    }
    for (int same = 0; same < 2; ++same) tally.aligned[same] /= aligned_weights_[same] + 1e-9f;
    tally.promise += tally.probability + 0.02f * tally.likeness + tally.interpolated +
                     0.5f * tally.aligned[0] + tally.aligned[1];
    for (int whose = 0; whose < 2; ++whose)
      tally.promise += 2 * shared_.precedent_likeness[whose] * tally.precedent[whose];
    tally.priority = tally.promise * std::exp(2 * foreseen(tokens_[index]));
    best_match = std::max(best_match, tally.match);
    shared_.counts.best_own_likeness = std::max(shared_.counts.best_own_likeness, tally.likeness);
    shared_.counts.best_probability = std::max(shared_.counts.best_probability, tally.probability);
    shared_.best_interpolated = std::max(shared_.best_interpolated, tally.interpolated);
    shared_.best_promise = std::max(shared_.best_promise, tally.promise);
  }
  shared_.counts.best_own_order = log_count(best_match);
}

std::vector<int32_t> Survey::candidates(size_t limit) const {
  std::vector<int32_t> order(tallies_.size());
  std::iota(order.begin(), order.end(), 0);
  limit = std::min(limit, order.size());
  std::partial_sort(order.begin(), order.begin() + limit, order.end(),
                    [&](int a, int b) { return tallies_[a].priority > tallies_[b].priority; });
  order.resize(limit);
  for (int32_t& index : order) index = tokens_[index];
  return order;
}

void Survey::describe(int32_t token, float* features) const {
  const size_t index = std::find(tokens_.begin(), tokens_.end(), token) - tokens_.begin();
  const Tally tally = index < tokens_.size() ? tallies_[index] : Tally{};
  Evidence evidence = shared_;
  CountEvidence& counts = evidence.counts;
  counts.probability = tally.probability;
  counts.log_probability = std::log(tally.probability + kFloor);
  counts.log_past = std::log(past_.probability(tally) + kFloor);
  counts.log_own = std::log(own_.probability(tally) + kFloor);
  for (int level = 0; level < kLevels; ++level) {
    if (tally.past[level] > 0) counts.past_order = kOrders[level], counts.past_count = tally.past[level];
    if (tally.own[level] > 0) counts.own_count = tally.own[level];
  }
  counts.past_order = log_count(counts.past_order);
  counts.past_count = log_count(counts.past_count);
  counts.own_order = log_count(tally.match);
  counts.own_count = log_count(counts.own_count);
  counts.own_likeness = tally.likeness;
  counts.own_recency = log_count(tally.distance);
  counts.own_uses = log_count(state_.text.uses(token) + std::count(branch_.begin(), branch_.end(), token));

  std::memcpy(evidence.predicted, tally.predicted, sizeof(tally.predicted));
  evidence.interpolated = tally.interpolated;
  evidence.log_interpolated = std::log(tally.interpolated + kFloor);
  for (int same = 0; same < 2; ++same) evidence.aligned[same] = std::sqrt(tally.aligned[same]);
  for (int whose = 0; whose < 2; ++whose)
    evidence.precedent[whose] = std::sqrt(tally.precedent[whose] * shared_.precedent_likeness[whose]);
  evidence.foreseen = foreseen(token);
  const auto found = state_.expected.find(token);
  const Expectation expected =
      found == state_.expected.end() ? Expectation{} : found->second.at(int(state_.text.tokens().size()));
  evidence.recently_expected = std::sqrt(expected.recent);
  evidence.log_long_expected = std::log(expected.lasting + 0.01f);
  evidence.log_frequency = std::log(history_.predictions.frequency(token) + kFloor);
  evidence.log_promise = std::log(tally.promise + kFloor);
  evidence.repeats_last = token == last_;
  std::memcpy(features, &evidence, sizeof(evidence));
}

}  // namespace leadout
