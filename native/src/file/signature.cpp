#include "file/signature.h"

#include <algorithm>

#include "file/json.h"

namespace ane_llama {

Signature Signature::parse(std::string_view json) {
  constexpr int32_t kFormatVersion = 3, kLongest = 1 << 24;
  const Json all = Json::parse(json), config = all["config"];
  if (const int32_t version = all["format_version"].integer(1, INT32_MAX);
      version > kFormatVersion) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                "the file has format version " + std::to_string(version) +
                    ", and this release reads up to " + std::to_string(kFormatVersion) +
                    ". Upgrade the runner, or export again with this release.");
  }
  Signature found;
  found.seq_length = all["seq_length"].integer(1, kLongest);
  found.cache_size = all["cache_size"].integer(1, kLongest);
  found.max_seq_length =
      static_cast<size_t>(std::clamp<double>(all["max_seq_length"].number(), 1, INT32_MAX));
  found.n_layers = config["n_layers"].integer(1, 1 << 10);
  found.n_kv_heads = config["n_kv_heads"].integer(1, 1 << 10);
  found.head_dim = config["head_dim"].integer(2, 1 << 12);
  found.vocab_size = config["vocab_size"].integer(1, kLongest);
  if (!config["trained_length"].is_null())
    found.trained_length = config["trained_length"].integer(1, INT32_MAX);
  if (!config["sliding_window"].is_null())
    found.sliding_window = config["sliding_window"].integer(1, INT32_MAX);
  found.half = all["dtype"].is("fp16");
  require(found.half || all["dtype"].is("fp32"), "its signature has an unknown dtype");
  found.backend = all["backend"].text();

  size_t logits = 0;
  for (const Json& width : all["logit_parts"].items())
    logits += found.logit_parts.emplace_back(width.integer(1, kLongest));
  for (const Json& id : all["stop_ids"].items())
    found.stop_ids.push_back(id.integer(INT32_MIN, INT32_MAX));
  for (const Json& frequency : config["rope"]["frequencies"].items())
    found.frequencies.push_back(frequency.number());
  found.amplitude = config["rope"]["amplitude"].number();
  require(logits == found.vocab_size && 2 * found.frequencies.size() == found.head_dim,
          "its signature's sizes disagree");

  found.has_rope.assign(found.n_layers, true);
  for (const Json& layer : config["layers_without_rope"].items()) {
    found.has_rope[layer.integer(0, static_cast<int32_t>(found.n_layers) - 1)] = false;
  }
  for (const Json& layer : all["key_offsets"].items()) {
    std::vector<float>& offsets = found.key_offsets.emplace_back();
    for (const Json& offset : layer.items()) offsets.push_back(static_cast<float>(offset.number()));
    require(offsets.empty() || offsets.size() == found.n_kv_heads * found.head_dim,
            "its signature's sizes disagree");
  }
  found.key_offsets.resize(found.n_layers);
  return found;
}

std::vector<std::vector<size_t>> Signature::input_shapes() const {
  std::vector<std::vector<size_t>> shapes = {{1, seq_length},
                                             {seq_length, head_dim},
                                             {seq_length, head_dim},
                                             {seq_length, cache_size + seq_length}};
  shapes.insert(shapes.end(), 2 * n_layers, {1, n_kv_heads, cache_size, head_dim});
  return shapes;
}

std::vector<std::vector<size_t>> Signature::output_shapes() const {
  std::vector<std::vector<size_t>> shapes;
  shapes.reserve(logit_parts.size() + 2 * n_layers);
  for (const size_t width : logit_parts) shapes.push_back({1, seq_length, width});
  shapes.insert(shapes.end(), 2 * n_layers, {1, n_kv_heads, seq_length, head_dim});
  return shapes;
}

}  // namespace ane_llama
