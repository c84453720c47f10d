// The Python bindings. Every size and index is checked here, so that the arithmetic need not.
#include <cstdlib>

#include "arrays.h"
#include "decoder.h"
#include "dispatch.h"
#include "draft_cell.h"
#include "packing.h"

namespace leadout {
namespace {

// Lets other Python threads run while this one has the processor.
struct Exclusive {
  explicit Exclusive(CpuBackend& processor) : lock(processor.mutex) {}
  nb::gil_scoped_release release;
  std::lock_guard<std::mutex> lock;
};

struct OwnedMatrix : Matrix {
  Array<const uint8_t, 2> tiles;
};

void check_tiles(size_t count, size_t bytes, DType dtype, int rows, int columns) {
  require(rows > 0 && columns > 0 && columns % kBlockLayouts[int(dtype)].values == 0 && columns % kSlice == 0,
          "the matrix is not in whole blocks");
  require(count == size_t(rows + kTile - 1) / kTile && bytes == tile_bytes(dtype, columns),
          "the tiles do not match the matrix's shape");
}

OwnedMatrix make_matrix(Array<const uint8_t, 2> tiles, DType dtype, int rows, int columns) {
  check_tiles(tiles.shape(0), tiles.shape(1), dtype, rows, columns);
  return {{tiles.data(), dtype, rows, columns, tiles.shape(1)}, tiles};
}

using Pieces = decltype(StoredRows::pieces);

PackingReport pack_checked(CpuBackend& processor, Array<uint8_t, 2> tiles, DType dtype, int rows, int columns,
                           std::variant<Array<const uint8_t, 1>, Pieces> source, DType stored_dtype,
                           int head_dim) {
  check_tiles(tiles.shape(0), tiles.shape(1), dtype, rows, columns);
  require(dtype == stored_dtype || (dtype == DType::q8_0 && stored_dtype < DType::q8_0),
          "no such conversion");
  require(head_dim == 0 || (head_dim > 0 && head_dim % 2 == 0 && rows % head_dim == 0),
          "the rows are not whole heads");
  StoredRows stored{stored_dtype, rows, columns, nullptr, {}, head_dim};
  if (const auto* memory = std::get_if<0>(&source)) {
    require(memory->size() == rows * stored.row_bytes(), "the bytes do not match the matrix's shape");
    stored.memory = memory->data();
  } else {
    stored.pieces = std::get<Pieces>(source);
    require(!stored.pieces.empty() && rows % stored.pieces.size() == 0, "the pieces are not whole rows");
  }
  const Exclusive turn(processor);
  return pack(processor, stored, dtype, tiles.data());
}

Linear make_linear(const OwnedMatrix& matrix, Weights bias) {
  return {matrix, std::move(bias), std::make_shared<Array<const uint8_t, 2>>(matrix.tiles)};
}

// Where one sequence's cache is. Python allocates the memory, and may share blocks between sequences.
struct CacheTable : Cache {
  CacheTable(const Decoder& decoder, bool is_short) : layout(decoder.layout()) { short_text = is_short; }

  CacheLayout layout;
  std::array<std::vector<Array<uint16_t, 1>>, 2> owners;
  size_t released = 0;  // Sliding blocks that are gone from the start.
  Array<float, 1> state_owner, journal_owner;

  void check(const Decoder& decoder) const {
    require(layout == decoder.layout(), "the cache belongs to another model");
    require(!layout.journal_floats || (state && journal), "the cache has no recurrent state");
  }

  void check(const Decoder& decoder, int64_t cached, int64_t rows) const {
    check(decoder);
    require(cached >= 0, "a cached length cannot be negative");
    for (const BlockKind kind : {kFull, kSliding})
      require(!layout.block_values[kind] || cached + rows <= int64_t(blocks[kind].size()) * kTile,
              "the block table is too short");
    require(int64_t(released) * kTile <= std::max<int64_t>(0, cached - layout.window + 1),
            "a block in the window was released");
    require(!layout.journal_floats || rows * layout.journal_floats <= journal_owner.size(),
            "the journal is too short");
  }
};

using SegmentArguments = std::vector<std::tuple<CacheTable*, int, std::vector<int>>>;

std::vector<Segment> checked(const Decoder& decoder, SegmentArguments& arguments, size_t rows,
                             size_t columns) {
  std::vector<Segment> segments;
  for (auto& [table, cached, parents] : arguments) {
    require(table, "a segment needs a cache");
    table->check(decoder, cached, parents.size());
    for (int row = 0; row < int(parents.size()); ++row)
      require(parents[row] >= -1 && parents[row] < row, "a parent must be an earlier row");
    rows -= parents.size();
    segments.push_back({table, cached, std::move(parents)});
  }
  require(rows == 0 && columns == size_t(decoder.hidden()), "the rows do not match the segments");
  return segments;
}

void bind_backend(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("f32", DType::f32)
      .value("f16", DType::f16)
      .value("bf16", DType::bf16)
      .value("q8_0", DType::q8_0)
      .value("q4_0", DType::q4_0)
      .value("q4_1", DType::q4_1)
      .value("q5_0", DType::q5_0)
      .value("q5_1", DType::q5_1)
      .value("q4_k", DType::q4_k)
      .value("q5_k", DType::q5_k)
      .value("q6_k", DType::q6_k)
      .value("q2_k", DType::q2_k)
      .value("q3_k", DType::q3_k)
      .value("iq4_nl", DType::iq4_nl)
      .value("iq4_xs", DType::iq4_xs)
      .value("mxfp4", DType::mxfp4);
  nb::class_<PackingReport>(module, "PackingReport")
      .def_ro("read_error", &PackingReport::read_error)
      .def_ro("finite", &PackingReport::finite)
      .def_ro("has_blanks", &PackingReport::has_blanks)
      .def_ro("in_range", &PackingReport::in_range);
  nb::class_<OwnedMatrix>(module, "Matrix")
      .def(nb::new_(&make_matrix), "tiles"_a, "dtype"_a, "rows"_a, "columns"_a)
      .def_ro("rows", &Matrix::rows)
      .def_ro("columns", &Matrix::columns);

  module.def("usable_kernel_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.push_back(set->name);
    return names;
  });

  nb::class_<CpuBackend>(module, "CpuBackend")
      .def("__init__",
           [](CpuBackend* self, const std::string& name, int threads) {
             const auto sets = usable_kernel_sets();
             const auto found = std::find_if(sets.begin(), sets.end(),
                                             [&](const KernelSet* set) { return set->name == name; });
             require(found != sets.end() && threads > 0, "no such kernel set, or no threads");
             new (self) CpuBackend(**found, threads);
           })
      .def_prop_ro("kernel_set", [](const CpuBackend& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const CpuBackend& self) { return self.pool.threads(); })
      .def_prop_ro("barriers", [](const CpuBackend& self) { return self.pool.barriers(); })
      .def_prop_ro("tasks", [](const CpuBackend& self) { return self.pool.tasks(); })
      .def("pack", &pack_checked, "tiles"_a.noconvert(), "dtype"_a, "rows"_a, "columns"_a, "source"_a,
           "stored_dtype"_a, "interleaved_head_dim"_a = 0)
      .def("rms_norm",
           [](const CpuBackend& self, Array<const float, 2> x, Vector norm, float epsilon) {
             const size_t columns = x.shape(1);
             require(norm.size() == columns && columns % kTile == 0, "the input does not match the norm");
             auto out = allocate<float>({x.shape(0), columns});
             for (size_t at = 0; at < x.size(); at += columns)
               self.kernels.rms_norm(x.data() + at, norm.data(), int(columns), epsilon, out.data() + at);
             return out;
           })
      .def(
          "multiply",
          [](CpuBackend& self, const OwnedMatrix& matrix, Array<const float, 2> x, MaybeVector norm,
             float epsilon, float cap) {
            require(x.shape(1) == size_t(matrix.columns) && (!norm || norm->size() == x.shape(1)),
                    "the input does not match the matrix");
            auto out = allocate<float>({x.shape(0), size_t(matrix.rows)});
            const Linear linear{matrix, {}, {}};
            const Exclusive turn(self);
            self.multiply({x.data(), int(x.shape(0)), matrix.columns, norm ? norm->data() : nullptr, epsilon},
                          {{.linear = &linear, .out = out.data(), .cap = cap}});
            return out;
          },
          "matrix"_a, "x"_a, "norm"_a = nb::none(), "epsilon"_a = 0.0f, "cap"_a = 0.0f)
      .def("read_rows", [](const CpuBackend& self, const OwnedMatrix& matrix, const std::vector<int>& rows) {
        auto out = allocate<float>({rows.size(), size_t(matrix.columns)});
        for (size_t i = 0; i < rows.size(); ++i) {
          require(rows[i] >= 0 && rows[i] < matrix.rows, "no such row");
          self.kernels.read_row(matrix, rows[i], out.data() + i * matrix.columns);
        }
        return out;
      });
}

void bind_layers(nb::module_& module) {
  using MaybeLinear = std::optional<Linear>;
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("clamped_silu", Activation::clamped_silu);
  nb::class_<Linear>(module, "Linear").def(nb::new_(&make_linear), "matrix"_a, "bias"_a);
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, float, Activation, float, float, int>(), "hidden"_a, "epsilon"_a, "activation"_a,
           "residual_scale"_a, "query_growth"_a, "query_period"_a);
  nb::class_<Rope>(module, "Rope")
      .def(nb::init<Weights, float, Weights>(), "frequencies"_a, "gain"_a, "short_frequencies"_a);
  nb::class_<SelfAttention>(module, "SelfAttention")
      .def(nb::init<int, int, int, int, float, Rope, Linear, bool, MaybeLinear, MaybeLinear, int, Weights,
                    Weights, Weights, Weights>(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, "window"_a, "scale"_a, "rope"_a, "q"_a, "gated"_a,
           "k"_a.none(), "v"_a.none(), "kv_source"_a, "q_norm"_a, "k_norm"_a, "v_norm"_a, "sinks"_a);
  nb::class_<DeltaNet>(module, "DeltaNet")
      .def(nb::init<int, int, int, int, bool, Linear, Linear, Linear, Linear, Weights, Weights, Weights,
                    Weights>(),
           "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, "tiled"_a, "qkv"_a, "z"_a, "a"_a,
           "b"_a, "conv"_a, "decay"_a, "dt_bias"_a, "norm"_a);
  nb::class_<ShortConv>(module, "ShortConv").def(nb::init<Linear, Weights>(), "projection"_a, "conv"_a);
  nb::class_<Mlp>(module, "Mlp").def(nb::init<Linear, Linear, Linear>(), "gate"_a, "up"_a, "down"_a);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<Linear, Mlp, int, bool, Weights, Weights, Weights, Weights, Weights, MaybeLinear>(),
           "router"_a, "stacked"_a, "used"_a, "renormalise"_a, "router_norm"_a, "norm"_a, "scales"_a,
           "output_norm"_a, "shared_output_norm"_a, "shared_gate"_a.none());
  nb::class_<LayerInput>(module, "LayerInput")
      .def(nb::init<Linear, Linear, Weights>(), "gate"_a, "projection"_a, "norm"_a);
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<Weights, Mixer, Linear, Weights, std::optional<Mlp>, std::optional<Experts>, Weights,
                    Weights, std::optional<LayerInput>, float>(),
           "mixer_norm"_a, "mixer"_a, "mixer_output"_a, "mlp_norm"_a, "mlp"_a.none(), "experts"_a.none(),
           "mixer_output_norm"_a, "feed_forward_output_norm"_a, "input"_a.none(), "output_scale"_a);
}

void bind_cache(nb::module_& module) {
  module.attr("BLOCK_POSITIONS") = kTile;
  nb::class_<CacheLayout>(module, "CacheLayout")
      .def_prop_ro("block_values",
                   [](const CacheLayout& self) {
                     return std::pair(self.block_values[kFull], self.block_values[kSliding]);
                   })
      .def_ro("window", &CacheLayout::window)
      .def_ro("state_floats", &CacheLayout::state_floats)
      .def_ro("journal_floats", &CacheLayout::journal_floats);

  nb::class_<CacheTable>(module, "CacheTable")
      .def(nb::init<const Decoder&, bool>())
      .def_prop_ro("unsettled", [](const CacheTable& self) { return self.accepted.size(); })
      .def(
          "append",
          [](CacheTable& self, size_t kind, Array<uint16_t, 1> block) {
            require(block.size() == self.layout.block_values.at(kind), "the block has the wrong size");
            self.owners[kind].push_back(block);
            self.blocks[kind].push_back(block.data());
          },
          "kind"_a, "block"_a.noconvert())
      .def("truncate",
           [](CacheTable& self, size_t count) {
             require(count >= self.released, "released blocks cannot be replaced");
             for (const BlockKind kind : {kFull, kSliding}) {
               if (count < self.blocks[kind].size())
                 self.blocks[kind].resize(count), self.owners[kind].resize(count);
             }
           })
      .def("release",
           [](CacheTable& self, size_t count) {
             require(count <= self.blocks[kSliding].size(), "there are not that many blocks");
             for (; self.released < count; ++self.released)
               self.owners[kSliding][self.released] = {}, self.blocks[kSliding][self.released] = nullptr;
           })
      .def(
          "set_state",
          [](CacheTable& self, Array<float, 1> state) {
            require(state.size() == self.layout.state_floats, "the state has the wrong size");
            self.state_owner = state, self.state = state.data();
            self.accepted.clear();
          },
          "state"_a.noconvert())
      .def(
          "set_journal",
          [](CacheTable& self, Array<float, 1> journal) {
            require(self.accepted.empty(), "the old journal is still needed");
            self.journal_owner = journal, self.journal = journal.data();
          },
          "journal"_a.noconvert());
}

void bind_decoder(nb::module_& module) {
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<CpuBackend&, Shape, std::vector<Layer>>(), nb::keep_alive<1, 2>())
      .def_prop_ro("layout", [](const Decoder& self) { return self.layout(); })
      .def(
          "forward",
          [](Decoder& self, Array<float, 2> x, SegmentArguments arguments, const std::vector<int>& tap_layers,
             bool bidirectional, std::optional<Array<const float, 2>> layer_inputs) {
            const auto segments = checked(self, arguments, x.shape(0), x.shape(1));
            for (const int layer : tap_layers)
              require(layer >= 0 && layer < self.depth(), "no such layer to tap");
            require(
                (layer_inputs ? layer_inputs->size() : 0) == x.shape(0) * self.depth() * self.input_width(),
                "the layers' inputs have the wrong size");
            auto taps = allocate<float>({x.shape(0), tap_layers.size(), x.shape(1)});
            const Exclusive turn(self.processor());
            self.forward(x.data(), segments, bidirectional, tap_layers, taps.data(),
                         layer_inputs ? layer_inputs->data() : nullptr);
            return taps;
          },
          "x"_a.noconvert(), "segments"_a, "tap_layers"_a, "bidirectional"_a = false,
          "layer_inputs"_a = nb::none())
      .def("write_kv",
           [](Decoder& self, Array<const float, 2> x, SegmentArguments arguments) {
             const auto segments = checked(self, arguments, x.shape(0), x.shape(1));
             const Exclusive turn(self.processor());
             self.write_kv(x.data(), segments);
           })
      .def("commit",
           [](Decoder& self, CacheTable& table, int cached, const std::vector<int>& rows) {
             for (size_t i = 0; i < rows.size(); ++i)
               require(rows[i] > (i ? rows[i - 1] : -1), "a branch's rows must ascend");
             table.check(self, cached, rows.empty() ? 0 : rows.back() + int64_t(1));
             require(table.accepted.empty(), "a segment can be committed only once");
             const Exclusive turn(self.processor());
             self.commit(table, cached, rows);
           })
      .def("settle", [](Decoder& self, CacheTable& table, size_t count) {
        table.check(self);
        require(count <= table.accepted.size(), "the state cannot reach that token");
        const Exclusive turn(self.processor());
        self.settle(table, int(count));
      });
}

void bind_draft_cell(nb::module_& module) {
  nb::class_<DraftCell>(module, "DraftCell")
      .def(nb::new_([](Weights mean, Weights scale, Linear fc, Linear embedding, std::vector<Mlp> layers,
                       Linear head, Linear carry, float epsilon) {
             DraftCell cell{mean, scale, fc, embedding, layers, head, carry, epsilon};
             cell.check();
             return cell;
           }),
           "mean"_a, "scale"_a, "fc"_a, "embedding"_a, "layers"_a, "head"_a, "carry"_a, "epsilon"_a)
      .def("start",
           [](const DraftCell& self, CpuBackend& processor, const std::vector<Array<const float, 2>>& taps) {
             Weights last;
             for (const auto& row : taps) {
               require(row.shape(1) == size_t(self.hidden()) && row.size() >= self.mean.size(),
                       "the taps do not match the cell");
               last.insert(last.end(), row.data() + row.size() - self.mean.size(), row.data() + row.size());
             }
             auto states = allocate<float>({taps.size(), size_t(self.width())});
             const Exclusive turn(processor);
             self.start(processor, last.data(), int(taps.size()), states.data());
             return states;
           })
      .def("step", [](const DraftCell& self, CpuBackend& processor, Array<const float, 2> before,
                      const std::vector<size_t>& parents, Array<const float, 2> embeddings) {
        const size_t rows = parents.size(), width = self.width();
        require(before.shape(1) == width && embeddings.shape(0) == rows &&
                    embeddings.shape(1) == size_t(self.hidden()),
                "the rows do not match the cell");
        auto states = allocate<float>({rows, width});
        auto logits = allocate<float>({rows, size_t(self.head.matrix.rows)});
        for (size_t row = 0; row < rows; ++row) {
          require(parents[row] < before.shape(0), "no such state");
          std::copy_n(before.data() + parents[row] * width, width, states.data() + row * width);
        }
        const Exclusive turn(processor);
        self.step(processor, embeddings.data(), int(rows), states.data(), logits.data());
        return std::pair(logits, states);
      });
}

// Sampling has no CpuBackend, but rounds differently in each set, so it follows the same variable.
const KernelSet* default_kernel_set() {
  const char* forced = std::getenv("LEADOUT_KERNELS");
  for (const KernelSet* set : usable_kernel_sets()) {
    if (forced && std::string(set->name) == forced) return set;
  }
  return usable_kernel_sets().front();
}

void bind_sampling(nb::module_& module) {
  const KernelSet* set = default_kernel_set();
  module.def("top", [set](Vector x, size_t k) {
    auto indices = allocate<int32_t>({std::min(k, x.size())});
    if (indices.size()) set->top(x.data(), int(x.size()), int(indices.size()), indices.data());
    return indices;
  });
  module.def("log_sum_exp", [set](Vector x) { return set->log_sum_exp(x.data(), int(x.size())); });
}

}  // namespace
}  // namespace leadout

NB_MODULE(_native, module) {
  // Models that live until the interpreter exits are not leaks.
  nb::set_leak_warnings(false);
  leadout::bind_backend(module);
  leadout::bind_layers(module);
  leadout::bind_cache(module);
  leadout::bind_decoder(module);
  leadout::bind_draft_cell(module);
  leadout::bind_sampling(module);
}
