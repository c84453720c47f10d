#include "predictions.h"

#include <algorithm>
#include <cmath>

namespace leadout {
namespace {

constexpr uint32_t kCheckMask = (1 << 24) - 1;
constexpr float kMaxMass = 1 << 20;  // Here all masses are halved, so that they follow the traffic.
constexpr float kStepsPerLogit = 8;
constexpr size_t kMostCompared = 64, kNearest = 8;

}  // namespace

Top likeliest(std::span<const float> logits) {
  constexpr size_t kBlock = 64;
  Top top;
  top.fill({0, -INFINITY});
  for (size_t first = 0; first < logits.size(); first += kBlock) {
    const auto block = logits.subspan(first, std::min(kBlock, logits.size() - first));
    const float bar = top.back().probability;
    int above = 0;  // This loop runs on vectors, and few blocks need the next.
    for (const float logit : block) above += logit > bar;
    for (size_t i = 0; above && i < block.size(); ++i) {
      if (!(block[i] > top.back().probability)) continue;
      int place = kTop - 1;
      for (; place && block[i] > top[place - 1].probability; --place) top[place] = top[place - 1];
      top[place] = {int32_t(first + i), block[i]};
    }
  }
  const float most = top[0].probability;
  float sum = 0;
  for (Weighted& one : top) sum += one.probability = std::exp(one.probability - most);
  for (Weighted& one : top) one.probability = std::isfinite(most) ? one.probability / sum : 0;
  return top;
}

Prediction::Follower Prediction::Follower::of(Weighted one) {
  return {uint32_t(one.token), uint32_t(4095 * std::sqrt(std::min(one.probability, 1.0f)) + 0.5f)};
}

void Prediction::add(std::span<const Weighted> mean, int more_rows) {
  const float share = float(more_rows) / (rows + more_rows);
  Weighted merged[kFollowers + kTop];
  Weighted* end = merged;
  for (const Follower follower : followers) {
    if (follower.root) *end++ = {int32_t(follower.token), (1 - share) * follower.probability()};
  }
  for (const auto [token, probability] : mean) {
    Weighted* place = std::find_if(merged, end, [token = token](Weighted one) { return one.token == token; });
    if (place == end) *end++ = {token, 0};
    place->probability += share * probability;
  }
  for (Follower& follower : followers) {
    follower = {};
    if (end == merged) continue;
    Weighted* best =
        std::max_element(merged, end, [](Weighted a, Weighted b) { return a.probability < b.probability; });
    follower = Follower::of(*best);
    *best = *--end;
  }
  rows = std::min(rows + more_rows, kMaxRows);
}

void Prediction::add(const Prediction& other) {
  Weighted mean[kFollowers];
  for (int i = 0; i < kFollowers; ++i)
    mean[i] = {int32_t(other.followers[i].token), other.followers[i].probability()};
  // One request's rows are much alike, so they count for few.
  add(mean, std::min<int>(other.rows, 3));
}

Fingerprint::Fingerprint(std::span<const float> logits) {
  float samples[kSize];
  for (size_t i = 0; i < kSize; ++i) {
    const float logit = logits[(2 * i + 1) * logits.size() / (2 * kSize)];
    samples[i] = std::isfinite(logit) ? logit : 0;
    mean += samples[i] / kSize;
  }
  for (size_t i = 0; i < kSize; ++i)
    values[i] = int8_t(std::clamp((samples[i] - mean) * kStepsPerLogit, -127.0f, 127.0f));
}

float Fingerprint::distance(const Fingerprint& other) const {
  int sum = 0;
  for (size_t i = 0; i < kSize; ++i) {
    const int16_t difference = values[i] - other.values[i];
    sum += difference * difference;
  }
  return float(sum);
}

void Precedents::add(const Fingerprint& before, int32_t token, const Top& top) {
  Precedent precedent{before, token, 0, {}};
  std::transform(top.begin(), top.begin() + Prediction::kFollowers, precedent.followers,
                 Prediction::Follower::of);
  add(precedent);
}

void Precedents::add(const Precedents& others) {
  for (uint64_t number = others.added_ - others.ring_.size(); number < others.added_; ++number)
    add(others.ring_[number % others.capacity_]);
}

void Precedents::add(Precedent precedent) {
  uint64_t& newest = newest_.try_emplace(precedent.token, added_).first->second;
  precedent.gap = added_ - newest < capacity_ ? uint32_t(added_ - newest) : 0;
  newest = added_++;
  if (ring_.size() < capacity_) return ring_.push_back(precedent);
  ring_[newest % capacity_] = precedent;
}

std::vector<Precedents::Match> Precedents::nearest(const Fingerprint& before, int32_t token) const {
  std::vector<Match> matches;
  const auto found = newest_.find(token);
  if (found == newest_.end()) return matches;
  matches.reserve(kMostCompared);
  for (uint64_t number = found->second; added_ - number <= capacity_ && matches.size() < kMostCompared;) {
    const Precedent& precedent = ring_[number % capacity_];
    matches.push_back({&precedent, precedent.before.distance(before)});
    if (!precedent.gap) break;
    number -= precedent.gap;
  }
  const auto end = matches.begin() + std::min(kNearest, matches.size());
  std::partial_sort(matches.begin(), end, matches.end(),
                    [](Match a, Match b) { return a.distance < b.distance; });
  matches.erase(end, matches.end());
  return matches;
}

const Prediction* Predictions::find(uint64_t hash) const {
  for (const Prediction& slot : std::span(&slots_[first_way(hash)], kWays)) {
    if (slot.rows && slot.check == (hash & kCheckMask)) return &slot;
  }
  return nullptr;
}

void Predictions::add(uint64_t hash, const Prediction& prediction) {
  auto* slot = const_cast<Prediction*>(find(hash));
  if (!slot) {
    Prediction* ways = &slots_[first_way(hash)];
    slot = std::min_element(ways, ways + kWays, [](auto& a, auto& b) { return a.rows < b.rows; });
    *slot = {};
    slot->check = hash & kCheckMask;
  }
  slot->add(prediction);
}

void Predictions::add_mass(int32_t token, float mass) {
  mass_[token % kBuckets] += mass;
  if ((total_mass_ += mass) > kMaxMass) {
    total_mass_ /= 2;
    for (float& one : mass_) one /= 2;
  }
  if (std::find(commonest_.begin(), commonest_.end(), token) == commonest_.end()) commonest_.push_back(token);
  std::sort(commonest_.begin(), commonest_.end(), [&](int a, int b) { return frequency(a) > frequency(b); });
  if (commonest_.size() > kCommonest) commonest_.pop_back();
}

}  // namespace leadout
