// What a runner needs of the signature. docs/runner-contract.md specifies it.
#pragma once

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
};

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

  // Refuses the file at `path` if its format is older or newer than this release's.
  static void check_version(const Json& all, const std::string& path);
  static Signature parse(const Json& all);

  const Method& body() const { return methods.front(); }
  const Method& head() const { return methods.back(); }
};

// For a part of a signature that a later release may have written.
Error unknown_to_this_release(const std::string& what);
Error unknown_role(const TensorSpec& tensor);

}  // namespace ane_llama
