#include "text/settings.h"

#include <algorithm>
#include <charconv>

#include "error.h"
#include "text/unicode.h"

namespace ane_llama {
namespace {

Json companion(const Files& files, const char* name) {
  const auto found = files.find(name);
  return found == files.end() ? Json() : Json::parse(found->second);
}

std::string_view without_suffix(std::string_view text, std::string_view suffix) {
  const bool ends =
      text.size() >= suffix.size() && text.substr(text.size() - suffix.size()) == suffix;
  return ends ? text.substr(0, text.size() - suffix.size()) : text;
}

// The class that transformers takes, by its name without "Tokenizer".
std::string_view class_name(std::string_view stated, std::string_view family) {
  for (const std::string_view classless : {"mistral", "mistral3", "ministral3", "olmo2", "olmo3",
                                           "granite", "granitemoehybrid", "phi3"}) {
    if (family == classless) return "";
  }
  if (family == "qwen2") return "Qwen2";
  if (family == "qwen3_5") return "Qwen3_5";
  if (!stated.empty()) return without_suffix(without_suffix(stated, "Fast"), "Tokenizer");
  if (family == "qwen3") return "Qwen2";
  if (family == "qwen3_5_text") return "Qwen3_5";
  return family == "gemma3" || family == "gemma3_text" ? "Gemma" : "";
}

TokenizerClass class_of(const Json& config, const Json& model, bool byte_level) {
  std::string_view stated = config["tokenizer_class"].text_or("");
  if (stated.empty()) stated = model["tokenizer_class"].text_or("");
  const std::string_view name = class_name(stated, model["model_type"].text_or(""));
  // A class for the other kind of vocabulary is a mislabel, and would garble every text.
  if (name == "Llama" && !byte_level) return TokenizerClass::kLlama;
  if (name == "Gemma" && !byte_level) return TokenizerClass::kGemma;
  if (name == "GPT2" && byte_level) return TokenizerClass::kGpt2;
  if (name == "Qwen2" && byte_level) return TokenizerClass::kQwen2;
  if (name == "Qwen3_5" && byte_level) return TokenizerClass::kQwen35;
  return TokenizerClass::kNone;
}

// The tokens that a class names where the settings are silent.
std::map<std::string, std::string> class_defaults(TokenizerClass kind) {
  const std::string end = "<|endoftext|>";
  switch (kind) {
    case TokenizerClass::kLlama:
      return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
    case TokenizerClass::kGemma:
      return {{"bos_token", "<bos>"},
              {"eos_token", "<eos>"},
              {"unk_token", "<unk>"},
              {"pad_token", "<pad>"},
              {"mask_token", "<mask>"}};
    case TokenizerClass::kGpt2:
      return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
    case TokenizerClass::kQwen2:
    case TokenizerClass::kQwen35:
      return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
    case TokenizerClass::kNone:
      break;
  }
  return {};
}

AddedToken special_token(const Json& given) {
  AddedToken token = given.is_text() ? AddedToken{std::string(given.text())} : added_token(given);
  token.special = true;
  return token;
}

}  // namespace

AddedToken added_token(const Json& fields) {
  AddedToken token{std::string(fields["content"].text())};
  token.special = fields["special"].flag().value_or(false);
  token.single_word = fields["single_word"].flag().value_or(false);
  token.lstrip = fields["lstrip"].flag().value_or(false);
  token.rstrip = fields["rstrip"].flag().value_or(false);
  token.normalized = fields["normalized"].flag();
  return token;
}

TokenizerSettings::TokenizerSettings(const Files& files, bool byte_level)
    : config_(companion(files, "tokenizer_config.json")),
      lists_added_(config_.has("added_tokens_decoder")) {
  kind = class_of(config_, companion(files, "config.json"), byte_level);
  // With that list, the two older files are not read.
  if (!lists_added_) specials_ = companion(files, "special_tokens_map.json");
  read_named();
  for (const auto& [digits, fields] : value("added_tokens_decoder").members()) {
    int32_t id = kNoId;
    std::from_chars(digits.data(), digits.data() + digits.size(), id);
    require(id >= 0 && id < kMostIds, "its tokenizer has an id out of range");
    added[id] = added_token(fields);
  }
  const Json older = lists_added_ ? Json() : companion(files, "added_tokens.json");
  for (const auto& [content, id] : older.members()) {
    bool special = false;
    for (const auto& [key, token] : named_) special = special || token.content == content;
    for (const AddedToken& token : extra_) special = special || token.content == content;
    added[id.integer(0, kMostIds - 1)] = {std::string(content), special};
  }
}

void TokenizerSettings::read_named() {
  const Json extra = value("extra_special_tokens");
  std::vector<std::string> keys = {"bos_token", "eos_token", "unk_token", "sep_token",
                                   "pad_token", "cls_token", "mask_token"};
  // Of those that name the same token, the last counts.
  const std::vector<Json> sources = {config_, specials_, value("model_specific_special_tokens"),
                                     extra};
  for (const Json& source : sources) {
    if (!source.is_object()) continue;
    for (const auto& [key, given] : source.members()) {
      const bool names_one = without_suffix(key, "_token") != key && !starts_with(key, "add_");
      if (names_one && std::count(keys.begin(), keys.end(), key) == 0) keys.emplace_back(key);
    }
  }
  std::map<std::string, std::string> defaults = class_defaults(kind);
  for (const std::string& key : keys) {
    const auto source = std::find_if(sources.rbegin(), sources.rend(),
                                     [&](const Json& each) { return each.has(key.c_str()); });
    const bool stated = source != sources.rend();
    const Json given = stated ? (*source)[key.c_str()] : Json();
    AddedToken token{stated ? "" : defaults[key], true};
    if (given.is_text() || given.has("content")) token = special_token(given);
    if (!token.content.empty()) named_.emplace_back(key, token);
  }
  const bool lists_extra = extra.is_list() && !extra.items().empty();
  const Json listed = lists_extra ? extra : value("additional_special_tokens");
  for (const Json& token : listed.items()) extra_.push_back(special_token(token));
}

std::string_view TokenizerSettings::prepend_scheme() const {
  if (kind == TokenizerClass::kGemma || !flag("add_prefix_space").value_or(true)) return "never";
  return flag("legacy").value_or(false) ? "always" : "first";
}

// Gemma 4's files leave BOS to the chat template, but no Gemma reads a text well without it.
std::optional<bool> TokenizerSettings::adds_bos() const {
  const std::optional<bool> stated = flag("add_bos_token");
  return kind == TokenizerClass::kGemma ? stated.value_or(true) : stated;
}

std::string TokenizerSettings::named(std::string_view key) const {
  const auto found = std::find_if(named_.begin(), named_.end(),
                                  [&](const auto& entry) { return entry.first == key; });
  return found == named_.end() ? "" : found->second.content;
}

std::vector<AddedToken> TokenizerSettings::tokens_to_add(const AddedTokens& own) const {
  AddedTokens stated = lists_added_ ? AddedTokens() : own;
  stated.insert(added.begin(), added.end());
  std::vector<AddedToken> tokens;
  std::map<std::string, size_t> places;
  const auto entry = [&](const AddedToken& token) -> AddedToken& {
    const auto [place, is_new] = places.emplace(token.content, tokens.size());
    return is_new ? tokens.emplace_back(token) : tokens[place->second];
  };
  for (const auto& [id, token] : stated) entry(token) = token;
  for (const auto& [key, token] : named_) entry(token).special = true;
  for (const AddedToken& token : extra_) entry(token);
  if (kind == TokenizerClass::kQwen2) {  // it adds these once more, with default settings
    for (const auto& [key, token] : named_) entry(token) = {token.content, true};
    for (const AddedToken& token : extra_) entry(token) = {token.content, true};
  }
  return tokens;
}

}  // namespace ane_llama
