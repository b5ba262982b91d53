// What a runner needs of the signature. docs/runner-contract.md specifies it.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "error.h"
#include "file/generation.h"
#include "file/tables.h"

namespace ane_llama {

enum class Dtype : uint8_t { kInt32, kFp16, kFp32 };

enum class Role : uint8_t {
  kTokens,
  kCos,
  kSin,
  kMask,
  kState,
  kStateRows,
  kHidden,
  kLogits,
  kLogitOffset,
  kQueryScale,
  kTaps,
  kAncestors,
  kLayerInput,
};

struct TensorSpec {
  std::string name, group;  // the group is empty for a tensor of none
  Shape shape;
  Shape per_row;  // what one more row adds to each axis
  Dtype dtype = Dtype::kFp32;
  Role role = Role::kTokens;

  bool half() const { return dtype == Dtype::kFp16; }
  size_t value_bytes() const { return half() ? 2 : 4; }
  size_t bytes() const;
};

using TensorSpecs = std::vector<TensorSpec>;

struct Method {
  std::string name;
  TensorSpecs inputs, outputs;

  // Takes the shapes that `base` has with `rows` in place of `base_rows`. It does not allocate.
  void resize(const Method& base, size_t base_rows, size_t rows);
};

constexpr const char* kPrefill = "prefill";  // the body again, with more rows

// What the host keeps for one sublayer.
struct State {
  std::vector<size_t> inputs, outputs;  // places among the body's
  bool rotated = false;
  std::vector<double> key_offset;  // empty for zeros
};

// Layers whose states have one kind and one shape, and share their positions and their mask.
struct CacheGroup {
  std::string name, kind;
  size_t slots = 0;
  size_t window = 0;          // 0 for none
  size_t trained_length = 0;  // 0 for none
  bool sinks = true;
  std::vector<double> frequencies;
  double amplitude = 1;
  double query_growth = 0;
  size_t query_period = 1;
  std::vector<State> states;
};

// The per-layer embeddings, which are the file's last bytes: for each token, a row for each layer.
struct EmbeddingTable {
  size_t layers = 0;  // 0 for no table
  size_t width = 0;
  size_t bits = 0;
  size_t groups = 0;  // of a row of integers, each with an fp16 scale
  Bytes rows;         // mapped, so that only those in use are ever read

  size_t value_bytes() const { return width * bits / 8; }
  size_t row_bytes() const { return value_bytes() + groups * sizeof(uint16_t); }
  const uint8_t* row(size_t token, size_t layer) const {
    return reinterpret_cast<const uint8_t*>(rows.data.get()) +
           (token * layers + layer) * row_bytes();
  }
};

struct Signature {
  size_t seq_length = 0;
  size_t most_rows = 0;   // of a prompt's step
  bool flexible = false;  // whether a method also takes fewer rows and fewer slots
  double row_cost = 0;    // a row's time as a share of a call's, where drafts are cut to pay
  uint64_t body_bytes = 0, head_bytes = 0;  // of the weights that a call reads
  size_t cache_size = 0;
  size_t max_seq_length = 0;
  size_t vocab_size = 0;
  std::string backend, compute_units;
  Ids stop_ids;
  GenerationDefaults generation;
  std::vector<Method> methods;  // the body, and then the head unless the body gives the logits
  std::vector<CacheGroup> groups;
  EmbeddingTable table;
  size_t hidden = 0;                   // its place among the body's outputs, if there is a head
  std::vector<size_t> logit_parts;     // their places among the head's outputs
  std::optional<size_t> logit_offset;  // likewise
  std::vector<size_t> logit_starts;    // the first id of each part

  // Refuses the file at `path` if its format is older or newer than this release's.
  static void check_version(const Json& all, const std::string& path);
  static Signature parse(const Json& all);

  const Method& body() const { return methods.front(); }
  const Method& head() const { return methods.back(); }
  bool has_head() const { return methods.size() > 1; }

  // Of the smallest step that takes that many tokens.
  size_t rows_for(size_t count) const;
  // The least, the usual and the most rows. Shapes that are right for these are right for all.
  std::array<size_t, 3> row_counts() const { return {rows_for(1), seq_length, most_rows}; }
  bool is_prefill(size_t rows) const { return rows > seq_length && !flexible; }
  Method with_rows(const Method& method, size_t rows) const;
  // As the program declares them. A flexible one has its largest shapes.
  std::vector<Method> program_methods() const;
};

// For a part of a signature that a later release may have written.
Error unknown_to_this_release(const std::string& what);
Error unknown_role(const TensorSpec& tensor);

}  // namespace ane_llama
