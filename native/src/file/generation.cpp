#include "file/generation.h"

namespace ane_llama {
namespace {

constexpr const char* kBadSetting = "its signature has a decoding setting out of range";

std::optional<double> stated_number(const Json& stored, double least, double most) {
  if (stored.is_null()) return std::nullopt;
  const double value = stored.number();
  require(value >= least && value <= most, kBadSetting);
  return value;
}

Ids parse_ids(const Json& list) {
  Ids ids;
  for (const Json& id : list.items()) ids.push_back(id.integer(0, INT32_MAX));
  return ids;
}

SequenceBias parse_bias(const Json& stored) {
  const std::vector<Json> ids_and_bias = stored.items();
  require(ids_and_bias.size() == 2, kBadSetting);
  Ids ids = parse_ids(ids_and_bias[0]);
  const auto bias = static_cast<float>(ids_and_bias[1].number());
  require(!ids.empty() && bias >= kBanned && bias <= -kBanned, kBadSetting);
  const int32_t token = ids.back();
  ids.pop_back();
  return {std::move(ids), token, bias};
}

}  // namespace

GenerationDefaults GenerationDefaults::parse(const Json& stored) {
  GenerationDefaults found;
  found.temperature = stated_number(stored["temperature"], 0, kTemperatureLimit);
  found.top_p = stated_number(stored["top_p"], 0, 1);
  if (!stored["top_k"].is_null()) found.top_k = stored["top_k"].integer(0, INT32_MAX);
  found.min_p = stated_number(stored["min_p"], 0, 1);
  found.repetition_penalty =
      stated_number(stored["repetition_penalty"], kLeastPenalty, kLargestPenalty);
  for (const Json& text : stored["stop_texts"].items()) found.stop_texts.emplace_back(text.text());
  found.suppress_ids = parse_ids(stored["suppress_ids"]);
  found.begin_suppress_ids = parse_ids(stored["begin_suppress_ids"]);
  for (const Json& bias : stored["sequence_biases"].items()) {
    found.sequence_biases.push_back(parse_bias(bias));
  }
  return found;
}

}  // namespace ane_llama
