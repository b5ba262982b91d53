#include "text/tokenizer.h"

#include <algorithm>
#include <array>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// Configs often name only one of the tokens that end a text or a turn.
constexpr std::array kEndTokens = {"</s>",       "<|endoftext|>", "<|im_end|>",    "<|end_of_text|>",
                                   "<|eom_id|>", "<|eot_id|>",    "<end_of_turn>", "<turn|>"};

// The exporter has checked the file, so little is needed to tell the formats apart.
std::unique_ptr<Vocabulary> open_vocabulary(const Files& files) {
  const auto found = files.find("tokenizer");
  require(found != files.end(), "its tokenizer is missing");
  const std::string& data = found->second;
  const bool is_json = starts_with(trimmed_left(data), "{") || starts_with(data, kByteOrderMark);
  if (is_json) return json_vocabulary(files, data);
  const bool is_protobuf = starts_with(data, "\n");  // the tag of its first field
  return is_protobuf ? sentencepiece_vocabulary(files, data) : tiktoken_vocabulary(files, data);
}

void check_utf8(std::string_view text) {
  if (is_utf8(text)) return;
  throw Error(ANE_LLAMA_BAD_ARGUMENT, "the text is not valid. Give it as UTF-8.");
}

}  // namespace

Tokenizer::Tokenizer(const Files& files, size_t rows)
    : vocabulary_(open_vocabulary(files)), rows_(rows) {
  const AddedTokens& added = vocabulary_->added;
  const int32_t highest_added = added.empty() ? 0 : added.rbegin()->first;
  vocab_size = std::max(vocabulary_->size, highest_added + 1);
  adds_space = vocabulary_->adds_space;
  index_added_tokens();
  bos_id_ = find_bos_id();
  require(bos_id_ < static_cast<int32_t>(rows), "its tokenizer belongs to another model");
  stop_ids = find_stop_ids();
  index_token_bytes();
}

void Tokenizer::index_added_tokens() {
  const bool reads_specials = !vocabulary_->settings.flag("split_special_tokens").value_or(false);
  for (const auto& [id, token] : vocabulary_->added) {
    if (token.special) {
      special_ids_[token.content] = id;
      specials_.add(token, id);
      if (reads_specials) early_.add(token, id);
    } else if (!token.is_normalized()) {
      early_.add(token, id);
    } else if (!vocabulary_->finds_words) {
      late_.add(token, id);
    }
  }
}

int32_t Tokenizer::special_id(const std::string& name) const {
  const auto found = special_ids_.find(name);
  return found == special_ids_.end() ? kNoId : found->second;
}

int32_t Tokenizer::find_bos_id() const {
  const std::optional<bool> add_bos = vocabulary_->settings.adds_bos();
  if (!add_bos.has_value()) return vocabulary_->bos_id;
  if (!*add_bos) return kNoId;
  const int32_t named = special_id(vocabulary_->settings.named("bos_token"));
  return named == kNoId ? vocabulary_->bos_id : named;
}

Ids Tokenizer::find_stop_ids() const {
  Ids ids = vocabulary_->stop_ids;
  ids.push_back(special_id(vocabulary_->settings.named("eos_token")));
  for (const char* name : kEndTokens) ids.push_back(special_id(name));
  ids.erase(std::remove(ids.begin(), ids.end(), kNoId), ids.end());
  return ids;
}

void Tokenizer::index_token_bytes() {
  const AddedTokens& added = vocabulary_->added;
  starts_ = {0};
  for (int32_t id = 0; id < static_cast<int32_t>(vocab_size); ++id) {
    const auto found = added.find(id);
    const bool prints = found == added.end() ? id < vocabulary_->size : !found->second.special;
    if (prints) bytes_ += vocabulary_->token_bytes(id);
    starts_.push_back(static_cast<uint32_t>(bytes_.size()));
  }
}

Ids Tokenizer::encode_prompt(std::string_view text) const {
  check_utf8(text);
  Ids ids = encode_escaped(text);
  const auto is_bos = [this](int32_t id) { return id == bos_id_; };
  ids.erase(ids.begin(), std::find_if_not(ids.begin(), ids.end(), is_bos));
  return with_bos(std::move(ids));
}

std::string Tokenizer::escape(std::string_view text) const {
  check_utf8(text);
  std::string escaped;
  for (size_t place = 0; place < text.size(); ++place) {
    if (specials_.starts_one(text.substr(place))) escaped += kEscape;
    escaped += text[place];
  }
  return escaped;
}

// As in transformers, normalized words are looked for last, between the other added tokens.
std::vector<TokenFinder::Part> Tokenizer::split_at_added_tokens(std::string_view text) const {
  std::vector<TokenFinder::Part> parts;
  for (const TokenFinder::Part& outer : early_.split(text)) {
    if (outer.id != kNoId) {
      parts.push_back(outer);
    } else {
      for (const TokenFinder::Part& inner : late_.split(outer.text)) parts.push_back(inner);
    }
  }
  return parts;
}

Ids Tokenizer::encode_escaped(std::string_view text) const {
  Ids ids;
  bool first = true;
  for (const TokenFinder::Part& part : split_at_added_tokens(text)) {
    if (part.id != kNoId) ids.push_back(part.id);
    const std::string plain = replaced(part.text, {&kEscape, 1}, "");
    if (!plain.empty()) vocabulary_->encode(plain, first, ids);
    first = false;
  }
  for (const int32_t id : ids) {
    if (static_cast<size_t>(id) < rows_) continue;
    throw Error(ANE_LLAMA_BAD_ARGUMENT, "the text holds the token with id " + std::to_string(id) +
                                            ", and the model has only " + std::to_string(rows_) +
                                            " rows. Leave it out, or resize the embedding.");
  }
  return ids;
}

Ids Tokenizer::with_bos(Ids ids) const {
  const bool has_bos = !ids.empty() && ids.front() == bos_id_;
  if (bos_id_ != kNoId && !has_bos) ids.insert(ids.begin(), bos_id_);
  return ids;
}

std::string_view Tokenizer::token_bytes(int32_t id) const {
  if (static_cast<size_t>(id) >= vocab_size) return {};
  return std::string_view(bytes_).substr(starts_[id], starts_[id + 1] - starts_[id]);
}

std::string_view Tokenizer::special_name(int32_t id) const {
  const auto found = vocabulary_->added.find(id);
  if (found == vocabulary_->added.end() || !found->second.special) return {};
  return found->second.content;
}

bool Tokenizer::holds_special_name(std::string_view text) const {
  for (size_t place = 0; place < text.size(); ++place) {
    if (specials_.starts_one(text.substr(place))) return true;
  }
  return false;
}

}  // namespace ane_llama
