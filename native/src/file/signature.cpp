#include "file/signature.h"

#include <algorithm>
#include <array>

#include "file/json.h"

namespace ane_llama {
namespace {

constexpr int32_t kFormatVersion = 4;
constexpr int32_t kLongestAxis = 1 << 24;
constexpr const char* kUpgradeRunner = "Upgrade the runner, or export again with this release.";
constexpr const char* kSignatureMisfit = "its signature's sizes disagree";
// In the order of their enums.
constexpr std::array kDtypeNames = {"int32", "fp16", "fp32"};
constexpr std::array kRoleNames = {
    "tokens", "cos",          "sin",         "mask", "state",     "state_rows", "hidden",
    "logits", "logit_offset", "query_scale", "taps", "ancestors", "layer_input"};

template <class Enum, class Names>
Enum parse_enum(const Json& tensor, const char* key, const Names& names) {
  const std::string value(tensor[key].text());
  const auto found = std::find(names.begin(), names.end(), value);
  if (found == names.end()) {
    throw unknown_to_this_release("tensor '" + std::string(tensor["name"].text()) + "' has the " +
                                  key + " '" + value + "'");
  }
  return static_cast<Enum>(found - names.begin());
}

std::vector<double> parse_numbers(const Json& list) {
  std::vector<double> numbers;
  for (const Json& number : list.items()) numbers.push_back(number.number());
  return numbers;
}

size_t length_or_zero(const Json& length) {
  return length.is_null() ? 0 : length.integer(1, INT32_MAX);
}

TensorSpecs parse_tensors(const Json& list) {
  TensorSpecs tensors;
  for (const Json& stored : list.items()) {
    TensorSpec& tensor = tensors.emplace_back();
    tensor.name = stored["name"].text();
    tensor.group = stored["group"].text_or("");
    tensor.role = parse_enum<Role>(stored, "role", kRoleNames);
    tensor.dtype = parse_enum<Dtype>(stored, "dtype", kDtypeNames);
    for (const Json& size : stored["shape"].items()) {
      tensor.shape.push_back(size.integer(1, kLongestAxis));
    }
    for (const Json& growth : stored["per_row"].items()) {
      tensor.per_row.push_back(growth.integer(0, kLongestAxis));
    }
    tensor.per_row.resize(tensor.shape.size());
    require((tensor.dtype == Dtype::kInt32) == (tensor.role == Role::kTokens),
            "its signature has a tensor of the wrong dtype");
  }
  return tensors;
}

Method parse_method(std::string_view name, const Json& stored) {
  return {std::string(name), parse_tensors(stored["inputs"]), parse_tensors(stored["outputs"])};
}

std::vector<size_t> places_with(Role role, const TensorSpecs& tensors) {
  std::vector<size_t> places;
  for (size_t place = 0; place < tensors.size(); ++place) {
    if (tensors[place].role == role) places.push_back(place);
  }
  return places;
}

std::vector<size_t> places_named(const Json& names, const TensorSpecs& tensors) {
  std::vector<size_t> places;
  for (const Json& name : names.items()) {
    const auto is_it = [&name](const TensorSpec& tensor) { return name.is(tensor.name); };
    const auto found = std::find_if(tensors.begin(), tensors.end(), is_it);
    require(found != tensors.end(), "its signature has a state with no tensor");
    places.push_back(found - tensors.begin());
  }
  return places;
}

Method parse_body(const Json& methods) {
  for (const auto& [name, method] : methods.members()) {
    for (const Json& input : method["inputs"].items()) {
      if (input["role"].is("tokens")) return parse_method(name, method);
    }
  }
  throw Damage("no method of its signature takes tokens");
}

CacheGroup parse_group(std::string_view name, const Json& stored) {
  CacheGroup group;
  group.name = name;
  group.slots = stored["slots"].integer(1, kLongestAxis);
  group.window = length_or_zero(stored["window"]);
  group.trained_length = length_or_zero(stored["trained_length"]);
  group.sinks = stored["sinks"].flag().value_or(true);
  const Json rope = stored["rope"];
  group.frequencies = parse_numbers(rope["frequencies"]);
  if (rope.has("amplitude")) group.amplitude = rope["amplitude"].number();
  if (rope.has("query_growth")) group.query_growth = rope["query_growth"].number();
  if (rope.has("query_period")) group.query_period = rope["query_period"].integer(1, INT32_MAX);
  return group;
}

EmbeddingTable parse_table(const Json& stored) {
  constexpr int32_t kMostLayers = 1 << 12;  // so that its size in bytes cannot overflow
  EmbeddingTable table;
  if (stored.is_null()) return table;
  table.layers = stored["layers"].integer(1, kMostLayers);
  table.width = stored["width"].integer(1, kLongestAxis);
  table.bits = stored["bits"].integer(4, 32);
  table.groups = stored["groups"].integer(0, kLongestAxis);
  const bool has_floats = table.groups == 0 && (table.bits == 16 || table.bits == 32);
  const bool has_whole_bytes = table.bits == 8 || (table.bits == 4 && table.width % 2 == 0);
  const bool has_integers = has_whole_bytes && table.groups != 0 && table.width % table.groups == 0;
  require(has_floats || has_integers, "its per-layer embeddings have an unknown form");
  return table;
}

State parse_state(const Json& stored, const Method& body) {
  State state;
  state.inputs = places_named(stored["inputs"], body.inputs);
  state.outputs = places_named(stored["outputs"], body.outputs);
  state.rotated = stored["rotated"].flag().value_or(false);
  state.key_offset = parse_numbers(stored["key_offset"]);
  return state;
}

std::vector<Json> states_in(std::string_view group, const Json& states) {
  std::vector<Json> found;
  for (const Json& state : states.items()) {
    if (state["group"].is(group)) found.push_back(state);
  }
  return found;
}

// Those that have states. Any other key may be a later release's, and is not read.
std::vector<CacheGroup> parse_groups(const Json& all, const Method& body) {
  std::vector<CacheGroup> groups;
  for (const auto& [name, stored] : all["groups"].members()) {
    const std::vector<Json> states = states_in(name, all["states"]);
    if (states.empty()) continue;
    CacheGroup& group = groups.emplace_back(parse_group(name, stored));
    group.kind = states.front()["kind"].text();
    for (const Json& state : states) {
      if (!state["kind"].is(group.kind)) {
        throw unknown_to_this_release("cache group '" + group.name + "' has a mix of kinds");
      }
      group.states.push_back(parse_state(state, body));
    }
  }
  return groups;
}

// The tensors of a group are left to its kind of state.
void check_body(const Signature& signature, size_t rows) {
  const Method body = signature.with_rows(signature.body(), rows);
  const auto is_in_group = [&signature](const TensorSpec& tensor) {
    return std::any_of(signature.groups.begin(), signature.groups.end(),
                       [&tensor](const CacheGroup& group) { return group.name == tensor.group; });
  };
  for (const TensorSpec& input : body.inputs) {
    if (is_in_group(input)) continue;
    if (input.role != Role::kTokens) throw unknown_role(input);
    require(input.shape == Shape{1, rows}, kSignatureMisfit);
  }
  for (const TensorSpec& output : body.outputs) {
    if (output.role == Role::kHidden) {
      require(output.shape.size() == 3 && output.shape[0] == 1 && output.shape[1] == rows,
              kSignatureMisfit);
      require(output.per_row.back() == 0, kSignatureMisfit);
    }
    if (is_in_group(output) != (output.role == Role::kStateRows)) throw unknown_role(output);
  }
}

void add_head(const Json& stored, Signature& signature) {
  const std::vector<size_t> hidden = places_with(Role::kHidden, signature.body().outputs);
  require(hidden.size() == 1, "its signature has no way to the logits");
  signature.hidden = hidden.front();
  signature.methods.push_back(parse_method("head", stored));
  const TensorSpec& given = signature.body().outputs[signature.hidden];
  for (const TensorSpec& input : signature.head().inputs) {
    if (input.role != Role::kHidden) throw unknown_role(input);
    require(input.shape == given.shape && input.dtype == given.dtype, kSignatureMisfit);
    require(!signature.flexible || input.per_row == given.per_row, kSignatureMisfit);
  }
}

void find_logits(Signature& signature) {
  const TensorSpecs& outputs = signature.head().outputs;
  signature.logit_parts = places_with(Role::kLogits, outputs);
  size_t width = 0;
  for (const size_t part : signature.logit_parts) {
    const Shape& shape = outputs[part].shape;
    require(!shape.empty() && shape == Shape{1, signature.seq_length, shape.back()},
            kSignatureMisfit);
    signature.logit_starts.push_back(width);
    width += shape.back();
  }
  require(width == signature.vocab_size, kSignatureMisfit);
  for (const size_t place : places_with(Role::kLogitOffset, outputs)) {
    require(outputs[place].shape == Shape{1, signature.seq_length, 1}, kSignatureMisfit);
    signature.logit_offset = place;
  }
}

void parse_shapes(const Json& all, Signature& signature) {
  signature.seq_length = all["seq_length"].integer(1, kLongestAxis);
  const Json prefill_length = all["prefill_length"];
  const auto least = static_cast<int32_t>(signature.seq_length);
  signature.most_rows =
      prefill_length.is_null() ? least : prefill_length.integer(least, kLongestAxis);
  signature.flexible = all["flexible"].is_true();
  if (all.has("row_cost")) signature.row_cost = all["row_cost"].number();
  if (all.has("weight_bytes")) {
    signature.body_bytes = all["weight_bytes"]["body"].count();
    signature.head_bytes = all["weight_bytes"]["head"].count();
  }
}

}  // namespace

void Method::resize(const Method& base, size_t base_rows, size_t rows) {
  const auto resize_all = [=](TensorSpecs& tensors, const TensorSpecs& given) {
    for (size_t place = 0; place < tensors.size(); ++place) {
      const TensorSpec& from = given[place];
      for (size_t axis = 0; axis < from.shape.size(); ++axis) {
        const size_t without_rows = from.shape[axis] - base_rows * from.per_row[axis];
        tensors[place].shape[axis] = without_rows + rows * from.per_row[axis];
      }
    }
  };
  resize_all(inputs, base.inputs);
  resize_all(outputs, base.outputs);
}

size_t Signature::rows_for(size_t count) const {
  if (flexible) return count;
  return count <= seq_length ? seq_length : most_rows;
}

Method Signature::with_rows(const Method& method, size_t rows) const {
  Method resized = method;
  resized.resize(method, seq_length, rows);
  return resized;
}

std::vector<Method> Signature::program_methods() const {
  std::vector<Method> declared = methods;
  if (is_prefill(most_rows)) {
    declared.push_back(with_rows(body(), most_rows));
    declared.back().name = kPrefill;
  } else {
    declared.front() = with_rows(body(), most_rows);
  }
  return declared;
}

size_t TensorSpec::bytes() const {
  size_t count = value_bytes();
  for (const size_t size : shape) count *= size;
  return count;
}

Error unknown_to_this_release(const std::string& what) {
  return {ANE_LLAMA_UNSUPPORTED,
          "the model's " + what + ", which this release does not know. " + kUpgradeRunner};
}

Error unknown_role(const TensorSpec& tensor) {
  const std::string role = kRoleNames.at(static_cast<size_t>(tensor.role));
  const std::string place = tensor.group.empty() ? "" : " in the group '" + tensor.group + "'";
  return unknown_to_this_release("tensor '" + tensor.name + "' has the role '" + role + "'" +
                                 place);
}

void Signature::check_version(const Json& all, const std::string& path) {
  const int32_t version = all["format_version"].integer(1, INT32_MAX);
  if (version == kFormatVersion) return;
  const std::string advice =
      version > kFormatVersion
          ? kUpgradeRunner
          : "Rewrite it with `ane-llama upgrade -m OLD -n NEW`, which needs no checkpoint.";
  throw Error(ANE_LLAMA_UNSUPPORTED, path + " has format version " + std::to_string(version) +
                                         ", and this runner reads version " +
                                         std::to_string(kFormatVersion) + ". " + advice);
}

Signature Signature::parse(const Json& all) {
  Signature found;
  parse_shapes(all, found);
  found.cache_size = all["cache_size"].integer(1, kLongestAxis);
  found.max_seq_length =
      static_cast<size_t>(std::clamp<double>(all["max_seq_length"].number(), 1, INT32_MAX));
  found.vocab_size = all["vocab_size"].integer(1, kLongestAxis);
  found.backend = all["backend"].text();
  found.compute_units = all["compute_units"].text_or("");
  for (const Json& id : all["stop_ids"].items()) {
    found.stop_ids.push_back(id.integer(INT32_MIN, INT32_MAX));
  }
  found.generation = GenerationDefaults::parse(all["generation"]);
  found.methods.push_back(parse_body(all["methods"]));
  found.groups = parse_groups(all, found.body());
  found.table = parse_table(all["table_format"]);
  for (const size_t rows : found.row_counts()) check_body(found, rows);
  if (places_with(Role::kLogits, found.body().outputs).empty()) {
    add_head(all["methods"]["head"], found);
  }
  require(found.has_head() || found.rows_for(1) == found.most_rows, kSignatureMisfit);
  find_logits(found);
  return found;
}

}  // namespace ane_llama
