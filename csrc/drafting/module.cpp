// The Python bindings of drafting. Every size and index is checked here.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "../arrays.h"
#include "tree.h"

namespace leadout {
namespace {

using TokenArray = Array<const int32_t, 1>;
using TokenList = std::vector<int32_t>;
// A forecast, how many depths it sees, and its scorer or None.
using HeadArguments = std::tuple<nb::object, int, nb::object>;

Tokens checked(Tokens tokens) {
  for (const int32_t token : tokens) require(token >= 0 && token <= kMaxToken, "a token is out of range");
  return tokens;
}

template <class T>
Result<T> array_of(const std::vector<T>& values, std::initializer_list<size_t> shape) {
  auto result = allocate<T>(shape);
  std::copy(values.begin(), values.end(), result.data());
  return result;
}

Head head_of(const HeadArguments& arguments) {
  const auto& [callback, depth, scorer] = arguments;
  const auto forecast = [callback = callback](const Wave& wave) {
    const size_t nodes = wave.tokens.size();
    const nb::object answer =
        callback(wave.depth, array_of(wave.requests, {nodes}), array_of(wave.parents, {nodes}),
                 array_of(wave.tokens, {nodes}), array_of(wave.asked, {nodes, kHistoryCandidates}));
    const auto [tokens, evidence] =
        nb::cast<std::pair<Array<const int32_t, 2>, Array<const float, 3>>>(answer);
    require(tokens.shape(0) == nodes && evidence.shape(0) == nodes && evidence.shape(1) == tokens.shape(1) &&
                evidence.shape(2) == kHeadFeatures,
            "a head's forecast has the wrong shape");
    Forecast result{tokens.shape(1), {tokens.data(), tokens.data() + tokens.size()}, {}};
    for (const int32_t token : result.tokens) require(token <= kMaxToken, "a token is out of range");
    const auto* first = reinterpret_cast<const HeadEvidence*>(evidence.data());
    result.evidence.assign(first, first + tokens.size());
    return result;
  };
  Head head{forecast, depth, nb::cast<const Perceptron*>(scorer)};
  require(!head.scorer || head.scorer->inputs() == kMixtureFeatures, "a scorer has the wrong inputs");
  return head;
}

void bind_noise(nb::module_& module) {
  module.def("gumbel", [](uint64_t seed, int position, TokenArray tokens) {
    auto noise = allocate<float>({tokens.size()});
    for (size_t i = 0; i < tokens.size(); ++i) noise.data()[i] = float(gumbel(seed, position, tokens(i)));
    return noise;
  });
  module.def("gumbel_argmax", [](Vector logits, double temperature, uint64_t seed, int position) {
    require(logits.size() > 0, "there are no logits");
    return gumbel_argmax(logits.data(), int(logits.size()), temperature, seed, position);
  });
}

void bind_tables(nb::module_& module) {
  nb::class_<NgramTable>(module, "NgramTable")
      .def(nb::init<uint32_t>(), "contexts"_a, nb::call_guard<nb::gil_scoped_release>())
      .def("count", [](NgramTable& self, TokenArray text,
                       size_t first) { self.count(checked({text.data(), text.size()}), first); })
      .def("insert",
           [](NgramTable& self, Array<const int32_t, 2> ngrams, TokenArray counts, TokenArray totals) {
             const size_t rows = ngrams.shape(0), length = ngrams.shape(1);
             require(counts.size() == rows && totals.size() == rows, "each n-gram needs a count and a total");
             nb::gil_scoped_release release;  // A server loads a table while it streams from another.
             for (size_t row = 0; row < rows; ++row) {
               const Tokens ngram = checked({ngrams.data() + row * length, length});
               require(counts(row) > 0 && counts(row) <= totals(row), "a count is out of range");
               require(self.insert(ngram, counts(row), totals(row)), "no context has that length");
             }
           });
  nb::class_<Perceptron>(module, "Perceptron")
      .def("__init__", [](Perceptron* self, size_t inputs, size_t units, Vector weights) {
        require(inputs <= Perceptron::kMaxInputs && units <= Perceptron::kMaxUnits &&
                    weights.size() == Perceptron::size(inputs, units),
                "a scorer has the wrong size");
        new (self) Perceptron(inputs, units, {weights.data(), weights.size()});
      });
  nb::class_<Predictions>(module, "Predictions")
      .def("__init__", [](Predictions* self, uint32_t contexts, const Perceptron& prior) {
        require(prior.inputs() == kHistoryFeatures, "a scorer has the wrong inputs");
        nb::gil_scoped_release release;
        new (self) Predictions(contexts, prior);
      });
  module.def("likeliest", [](Array<const float, 2> logits) {
    const size_t rows = logits.shape(0), vocab = logits.shape(1);
    auto tokens = allocate<int32_t>({rows, kTop});
    auto probabilities = allocate<float>({rows, kTop});
    for (size_t row = 0, i = 0; row < rows; ++row) {
      for (const Weighted one : likeliest({logits.data() + row * vocab, vocab}))
        tokens.data()[i] = one.token, probabilities.data()[i++] = one.probability;
    }
    return std::pair(tokens, probabilities);
  });
}

void observe(DraftState& self, const TokenList& tokens, const std::vector<int>& parents,
             Array<const int32_t, 2> top, Array<const float, 2> probabilities,
             std::optional<Array<const float, 2>> logits) {
  const size_t count = checked(tokens).size(), width = top.shape(1);
  require(parents.size() == count && top.shape(0) == count && probabilities.shape(0) == count &&
              probabilities.shape(1) == width,
          "each row needs a parent and its likeliest tokens");
  checked({top.data(), top.size()});
  std::vector<VerifiedRow> rows;
  for (size_t row = 0; row < count; ++row) {
    require(row ? parents[row] >= 0 && parents[row] < int(row) : parents[row] == -1, "the rows are no tree");
    rows.push_back({tokens[row], parents[row], {}});
    for (size_t i = 0; i < std::min<size_t>(width, kTop); ++i) {
      const float probability = probabilities(row, i);
      rows.back().top[i] = {top(row, i), probability > 0 ? std::min(probability, 1.0f) : 0};
    }
  }
  SharedLogits shared;
  if (logits) {
    require(logits->shape(0) == count, "each row needs its logits");
    shared = {{std::make_shared<Array<const float, 2>>(*logits), logits->data()}, logits->shape(1)};
  }
  self.observe(std::move(rows), std::move(shared));
}

void bind_state(nb::module_& module) {
  nb::class_<DraftState>(module, "DraftState")
      .def(
          "__init__",
          [](DraftState* self, TokenArray prompt, float temperature, uint64_t seed, const Predictions* shared,
             std::vector<float> trust) {
            require(prompt.size() > 0, "a prompt needs a token");
            new (self) DraftState(checked({prompt.data(), prompt.size()}), temperature, seed, shared, trust);
          },
          "prompt"_a, "temperature"_a, "seed"_a, "shared"_a.none(), "trust"_a)
      .def_prop_ro("newest", [](const DraftState& self) { return self.text.tokens().back(); })
      .def("text",
           [](const DraftState& self) {
             const Tokens text = self.text.tokens();
             return array_of(TokenList(text.begin(), text.end()), {text.size()});
           })
      .def("observe", observe, "tokens"_a, "parents"_a, "top"_a, "probabilities"_a, "logits"_a = nb::none())
      .def("advance", [](DraftState& self, const TokenList& tokens) { self.advance(checked(tokens)); })
      .def("teach", &DraftState::teach)
      .def("evidence", [](DraftState& self, const NgramTable& counts, const Predictions& predictions,
                          const TokenList& branch, TokenList tokens, size_t limit) {
        self.text.catch_up();
        const History history{counts, predictions};
        const Survey survey(history, self, checked(branch));
        const size_t given = checked(tokens).size();
        for (const int32_t token : survey.candidates(given + limit)) {
          if (tokens.size() < given + limit && !std::count(tokens.begin(), tokens.end(), token))
            tokens.push_back(token);
        }
        auto features = allocate<float>({tokens.size(), kHistoryFeatures});
        for (size_t i = 0; i < tokens.size(); ++i)
          survey.describe(tokens[i], features.data() + i * kHistoryFeatures);
        return std::pair(array_of(tokens, {tokens.size()}), features);
      });
}

// For each request: its state, its pointer's keys, and how many positions those reach up to.
using PointerArguments = std::vector<std::tuple<const DraftState*, Array<const float, 2>, size_t>>;

auto describe(const DraftVocabulary& self, Array<const float, 2> outputs, float confidence_bias, int depth,
              TokenArray requests, TokenArray previous, Array<const int32_t, 2> asked,
              const PointerArguments& pointers, std::pair<float, float> pointer_biases) {
  const size_t nodes = outputs.shape(0), width = kHeadCandidates + kPointerCandidates + asked.shape(1);
  require(requests.size() == nodes && previous.size() == nodes && asked.shape(0) == nodes &&
              outputs.shape(1) >= self.size() + (pointers.empty() ? 1 : kPointerSize + 2),
          "a head's outputs have the wrong shape");
  auto tokens = allocate<int32_t>({nodes, width});
  auto evidence = allocate<float>({nodes, width, kHeadFeatures});
  std::fill_n(tokens.data(), tokens.size(), -1), std::fill_n(evidence.data(), evidence.size(), 0);
  for (size_t node = 0; node < nodes; ++node) {
    const float *logits = outputs.data() + node * outputs.shape(1), *confidence = logits + self.size();
    std::optional<Pointer> pointer;
    if (!pointers.empty()) {
      const auto& [state, keys, end] = pointers.at(requests(node));
      require(state && keys.shape(1) == kPointerSize && keys.shape(0) <= end &&
                  end <= state->text.tokens().size(),
              "a pointer's keys do not fit the text");
      pointer = {{keys.data(), keys.size()}, state->text.tokens().first(end), confidence + 1,
                 pointer_biases.first,       pointer_biases.second,           previous(node)};
    }
    self.describe(logits, *confidence + confidence_bias, depth, pointer ? &*pointer : nullptr,
                  {asked.data() + node * asked.shape(1), asked.shape(1)}, tokens.data() + node * width,
                  reinterpret_cast<HeadEvidence*>(evidence.data()) + node * width);
  }
  return std::pair(tokens, evidence);
}

auto grow(const NgramTable* counts, const Predictions* predictions, const std::vector<DraftState*>& states,
          const std::vector<HeadArguments>& arguments, Vector floors) {
  std::optional<History> history;
  if (counts && predictions) history.emplace(History{*counts, *predictions});
  std::vector<Head> heads;
  for (const HeadArguments& one : arguments) heads.push_back(head_of(one));
  for (const DraftState* state : states) {
    require(state && state->trust.size() == heads.size() + 1 && (state->scorer || !history),
            "a request was started for other sources");
  }
  require(std::is_sorted(floors.data(), floors.data() + floors.size()), "the floors must rise");
  std::vector<std::vector<std::tuple<int32_t, int, float, int>>> trees;
  for (const auto& tree :
       grow_trees(history ? &*history : nullptr, states, heads, {floors.data(), floors.size()})) {
    trees.emplace_back();
    for (const DraftNode& node : tree)
      trees.back().emplace_back(node.token, node.parent, node.probability, node.source);
  }
  return trees;
}

void bind_trees(nb::module_& module) {
  module.attr("HISTORY_CANDIDATES") = kHistoryCandidates;
  module.attr("HEAD_CANDIDATES") = kHeadCandidates + kPointerCandidates;
  module.attr("COUNT_FEATURES") = kCountFeatures;
  module.attr("HEAD_FEATURES") = kHeadFeatures;
  module.attr("MIXTURE_FEATURES") = kMixtureFeatures;
  module.attr("MAX_UNITS") = Perceptron::kMaxUnits;
  nb::class_<DraftVocabulary>(module, "DraftVocabulary")
      .def("__init__",
           [](DraftVocabulary* self, TokenArray tokens, uint32_t target_vocab) {
             const Tokens known = checked({tokens.data(), tokens.size()});
             require(!known.empty() && uint32_t(*std::max_element(known.begin(), known.end())) < target_vocab,
                     "a token is out of range");
             new (self) DraftVocabulary(known, target_vocab);
           })
      .def("describe", describe);
  module.def("grow", grow, "counts"_a.none(), "predictions"_a.none(), "states"_a, "heads"_a, "floors"_a);
  module.def("mixture_features", [](const NgramTable& counts, const Predictions& predictions,
                                    DraftState& state, const TokenList& branch, nb::object forecast) {
    require(state.scorer.has_value(), "a request was started for other sources");
    const auto [tokens, features] =
        mixture_features({counts, predictions}, state, checked(branch), head_of({forecast, 0, nb::none()}));
    return std::pair(array_of(tokens, {tokens.size()}),
                     array_of(features, {tokens.size(), kMixtureFeatures}));
  });
}

}  // namespace
}  // namespace leadout

NB_MODULE(_drafting, module) {
  nb::set_leak_warnings(false);
  leadout::bind_noise(module);
  leadout::bind_tables(module);
  leadout::bind_state(module);
  leadout::bind_trees(module);
}
