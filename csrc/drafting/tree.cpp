#include "tree.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace leadout {
namespace {

// The sampler's noise is known ahead. A drafter's logits miss the target's by about this much, which sets how
// far the noise should move its odds.
constexpr float kLogitError = 1.3f;
constexpr float kOutsiderNoise = 1.0f;  // That of the luckiest token that is no candidate.
constexpr float kMaxLogOdds = 30;
constexpr float kLeastDoubt = 0.02f;  // Of a head that has no scorer.
constexpr float kLikeliestChild = 0.9f;

// Zero for what is not a number, as a damaged head may give.
float odds_of(float log_odds) { return std::isnan(log_odds) ? 0 : std::exp(std::min(log_odds, kMaxLogOdds)); }

// The candidates for one node's children.
class Candidates {
 public:
  Candidates(const History* history, DraftState& state, Tokens branch)
      : state_(state), position_(int(state.text.tokens().size() + branch.size())) {
    if (!history) return;
    survey_.emplace(*history, state, branch);
    for (const int32_t token : survey_->candidates(kHistoryCandidates)) place_of(token);
    own_ = tokens.size();
    for (const float log_odds : log_odds_) own_total_ += odds_of(log_odds);
  }

  void ask(Wave& wave) const {
    for (size_t i = 0; i < kHistoryCandidates; ++i) wave.asked.push_back(i < own_ ? tokens[i] : -1);
  }

  // Calls `take` with the place, the evidence and the features of each token that the head speaks of.
  template <class Take>
  void read(const Forecast& forecast, size_t node, Take take) {
    for (size_t i = node * forecast.width; i < (node + 1) * forecast.width && forecast.tokens[i] >= 0; ++i) {
      const size_t place = place_of(forecast.tokens[i]);
      float features[kMixtureFeatures];
      std::copy_n(&features_[place * kHistoryFeatures], kCountFeatures, features);
      std::memcpy(features + kCountFeatures, &forecast.evidence[i], sizeof(HeadEvidence));
      features[kMixtureFeatures - 2] = std::clamp(log_odds_[place], -12.0f, 12.0f);
      features[kMixtureFeatures - 1] = std::log(history_probability(place) + 1e-4f);
      take(place, forecast.evidence[i], features);
    }
  }

  void hear(int source, const Head& head, const Forecast& forecast, size_t node) {
    const size_t first = votes_.size();
    float doubt = 1;
    read(forecast, node, [&](size_t place, const HeadEvidence& evidence, const float* features) {
      const float odds = odds_of(head.scorer ? head.scorer->log_odds(features) : evidence.log_probability);
      votes_.push_back({source, place, odds, evidence.probability});
      doubt -= odds;
    });
    for (size_t i = first; !head.scorer && i < votes_.size(); ++i)
      votes_[i].odds /= std::max(doubt, kLeastDoubt);
  }

  // Pools the sources by adding their odds, so that one which knows nothing takes nothing from the others.
  // Calls `take` with each token, its probability and its source.
  template <class Take>
  void settle(ScoredNode& node, Take take) {
    const size_t count = tokens.size();
    std::vector<float> luck(count, 1), pooled(count), claims(count);
    std::vector<int> sources(count);
    for (size_t i = 0; state_.temperature && i < count; ++i) {
      const float noise = float(gumbel(state_.seed, position_, tokens[i])) - kOutsiderNoise;
      luck[i] = odds_of(noise * state_.temperature / kLogitError);
    }
    for (size_t i = 0; i < own_; ++i) {
      node.history.push_back(odds_of(log_odds_[i]) * luck[i]);
      claims[i] = history_probability(i);
    }
    normalise(node.history);
    std::copy(node.history.begin(), node.history.end(), pooled.begin());
    if (!votes_.empty()) {
      node.by_source.resize(state_.trust.size() * count);
      for (size_t i = 0; i < own_; ++i) node.by_source[i] = odds_of(log_odds_[i] + state_.trust[0]) * luck[i];
      for (const Vote& vote : votes_) {
        node.by_source[vote.source * count + vote.place] =
            vote.odds * std::exp(state_.trust[vote.source]) * luck[vote.place];
        if (vote.claim > claims[vote.place])
          claims[vote.place] = vote.claim, sources[vote.place] = vote.source;
      }
      normalise(node.by_source);
      std::fill(pooled.begin(), pooled.end(), 0);
      for (size_t i = 0; i < node.by_source.size(); ++i) pooled[i % count] += node.by_source[i];
    }
    for (size_t i = 0; i < count; ++i) take(tokens[i], std::min(pooled[i], 1.0f), sources[i]);
    node.candidates = std::move(tokens);
    node.features = std::move(features_);
  }

  std::vector<int32_t> tokens;

 private:
  struct Vote {
    int source;
    size_t place;
    float odds, claim;
  };

  static void normalise(std::vector<float>& odds) {
    const float total = std::accumulate(odds.begin(), odds.end(), 1.0f);
    for (float& one : odds) one /= total;
  }

  float history_probability(size_t place) const {
    return place < own_ ? odds_of(log_odds_[place]) / own_total_ : 0;
  }

  size_t place_of(int32_t token) {
    const size_t place = std::find(tokens.begin(), tokens.end(), token) - tokens.begin();
    if (place < tokens.size()) return place;
    tokens.push_back(token);
    features_.resize(features_.size() + kHistoryFeatures);
    float* features = &features_[place * kHistoryFeatures];
    if (survey_) survey_->describe(token, features);
    log_odds_.push_back(survey_ ? state_.scorer->log_odds(features) : 0);
    return place;
  }

  DraftState& state_;
  int position_;
  std::optional<Survey> survey_;
  size_t own_ = 0;  // The first so many are history's own.
  float own_total_ = 1;
  std::vector<float> features_, log_odds_;
  std::vector<Vote> votes_;
};

// One request's tree. It holds the likeliest nodes so far, and a node is never likelier than its parent.
class Tree {
 public:
  struct Node : DraftNode {
    int depth;
    int scored = -1, in_wave = -1;  // Its places once it is expanded.
  };

  explicit Tree(int32_t newest) : nodes{{{newest, -1, 1, 0}, 0}} {}

  void add(int parent, int32_t token, float probability, int source, float floor) {
    const float reach = nodes[parent].probability * probability;
    if (!(reach > floor)) return;
    ranked_.push_back(int(nodes.size()));
    nodes.push_back({{token, parent, reach, source}, nodes[parent].depth + 1});
  }

  void prune(std::span<const float> floors) {
    std::stable_sort(ranked_.begin(), ranked_.end(),
                     [&](int a, int b) { return nodes[a].probability > nodes[b].probability; });
    size_t kept = 0;
    while (kept < std::min(ranked_.size(), floors.size()) && nodes[ranked_[kept]].probability > floors[kept])
      ++kept;
    ranked_.resize(kept);
  }

  // The nodes of this depth whose children could still be kept.
  std::vector<int> frontier(int depth, std::span<const float> floors) const {
    if (!depth) return {0};
    std::vector<int> found;
    for (size_t rank = 0; rank < ranked_.size() && rank + 1 < floors.size(); ++rank) {
      const Node& node = nodes[ranked_[rank]];
      if (node.depth == depth && kLikeliestChild * node.probability > floors[rank + 1])
        found.push_back(ranked_[rank]);
    }
    return found;
  }

  std::vector<int32_t> branch(int node) const {
    std::vector<int32_t> tokens(nodes[node].depth);
    for (; node; node = nodes[node].parent) tokens[nodes[node].depth - 1] = nodes[node].token;
    return tokens;
  }

  std::vector<DraftNode> result() const {
    std::vector<int> rank_of(nodes.size(), -1);
    std::vector<DraftNode> kept;
    for (const int index : ranked_) {
      rank_of[index] = int(kept.size());
      kept.push_back(nodes[index]);
      kept.back().parent = rank_of[nodes[index].parent];
    }
    return kept;
  }

  std::vector<Node> nodes;  // The first is the newest token of the text.

 private:
  std::vector<int> ranked_;
};

}  // namespace

std::vector<std::vector<DraftNode>> grow_trees(const History* history, std::span<DraftState* const> states,
                                               std::span<const Head> heads, std::span<const float> floors) {
  std::vector<Tree> trees;
  for (DraftState* state : states) {
    if (history) state->text.catch_up();
    state->scored.clear();
    trees.emplace_back(state->text.tokens().back());
  }
  for (int depth = 0; depth < int(floors.size()); ++depth) {
    Wave wave;
    wave.depth = depth;
    std::vector<int> members;
    std::vector<Candidates> candidates;
    for (size_t request = 0; request < trees.size(); ++request) {
      Tree& tree = trees[request];
      for (const int index : tree.frontier(depth, floors)) {
        Tree::Node& node = tree.nodes[index];
        node.in_wave = int(members.size());
        members.push_back(index);
        wave.requests.push_back(int32_t(request));
        wave.tokens.push_back(node.token);
        wave.parents.push_back(index ? tree.nodes[node.parent].in_wave : -1);
        candidates.emplace_back(history, *states[request], tree.branch(index)).ask(wave);
      }
    }
    if (members.empty()) break;
    for (size_t head = 0; head < heads.size(); ++head) {
      if (depth >= heads[head].depth) continue;
      const Forecast forecast = heads[head].forecast(wave);
      for (size_t i = 0; i < members.size(); ++i) candidates[i].hear(int(head) + 1, heads[head], forecast, i);
    }
    for (size_t i = 0; i < members.size(); ++i) {
      Tree& tree = trees[wave.requests[i]];
      std::vector<ScoredNode>& scored = states[wave.requests[i]]->scored;
      Tree::Node& node = tree.nodes[members[i]];
      node.scored = int(scored.size());
      scored.push_back({members[i] ? tree.nodes[node.parent].scored : -1, node.token});
      candidates[i].settle(scored.back(), [&](int32_t token, float probability, int source) {
        tree.add(members[i], token, probability, source, floors[0]);
      });
    }
    for (Tree& tree : trees) tree.prune(floors);
  }
  std::vector<std::vector<DraftNode>> results;
  for (const Tree& tree : trees) results.push_back(tree.result());
  return results;
}

std::pair<std::vector<int32_t>, std::vector<float>> mixture_features(const History& history,
                                                                     DraftState& state, Tokens branch,
                                                                     const Head& head) {
  state.text.catch_up();
  Candidates candidates(&history, state, branch);
  Wave wave{int(branch.size()),
            {0},
            {(branch.empty() ? state.text.tokens() : branch).back()},
            {branch.empty() ? -1 : 0},
            {}};
  candidates.ask(wave);
  std::pair<std::vector<int32_t>, std::vector<float>> result;
  candidates.read(head.forecast(wave), 0, [&](size_t place, const HeadEvidence&, const float* features) {
    result.first.push_back(candidates.tokens[place]);
    result.second.insert(result.second.end(), features, features + kMixtureFeatures);
  });
  return result;
}

}  // namespace leadout
