#include "text/tokenizer.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {
namespace {

// The exporter has checked the file, so little is needed to tell the formats apart.
std::unique_ptr<Vocabulary> open_vocabulary(const Files& files) {
  const auto found = files.find("tokenizer");
  require(found != files.end(), "its tokenizer is missing");
  const std::string& data = found->second;
  const bool is_json = starts_with(trimmed_left(data), "{") || starts_with(data, "\xEF\xBB\xBF");
  if (is_json) return json_vocabulary(files, data);
  return starts_with(data, "\n") ? sentencepiece_vocabulary(files, data)
                                 : tiktoken_vocabulary(files, data);
}

void check_utf8(std::string_view text) {
  if (!is_utf8(text))
    throw Error(ANE_LLAMA_BAD_ARGUMENT, "the text is not valid. Give it as UTF-8.");
}

}  // namespace

Tokenizer::Tokenizer(const Files& files, size_t rows)
    : vocabulary_(open_vocabulary(files)), rows_(rows) {
  const AddedTokens& added = vocabulary_->added;
  const TokenizerSettings& settings = vocabulary_->settings;
  vocab_size = std::max(vocabulary_->size, added.empty() ? 1 : added.rbegin()->first + 1);
  adds_space = vocabulary_->adds_space;

  std::map<std::string, int32_t> special_ids;
  const bool reads_specials = !settings.flag("split_special_tokens").value_or(false);
  for (const auto& [id, token] : added) {
    if (token.special) {
      special_ids[token.content] = id;
      specials_.add(token, id);
    }
    // As in transformers, normalized words are looked for last, in the text between the other added
    // tokens.
    if (token.special ? reads_specials : !token.is_normalized()) early_.add(token, id);
    if (!token.special && token.is_normalized() && !vocabulary_->finds_words) late_.add(token, id);
  }

  bos_id_ = vocabulary_->bos_id;
  if (const std::optional<bool> add_bos = settings.flag("add_bos_token")) {
    const auto named = special_ids.find(settings.named("bos_token"));
    bos_id_ = !*add_bos ? kNoId : named == special_ids.end() ? bos_id_ : named->second;
  }
  require(bos_id_ < static_cast<int32_t>(rows), "its tokenizer belongs to another model");
  // Configs often name only one of the tokens that end a text or a turn.
  stop_ids = vocabulary_->stop_ids;
  const std::string eos = settings.named("eos_token");
  for (const char* name : {eos.c_str(), "</s>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>",
                           "<|eom_id|>", "<|eot_id|>"}) {
    if (special_ids.count(name) > 0) stop_ids.push_back(special_ids[name]);
  }

  starts_ = {0};
  for (int32_t id = 0; id < static_cast<int32_t>(vocab_size); ++id) {
    const auto found = added.find(id);
    if (found == added.end() ? id < vocabulary_->size : !found->second.special)
      bytes_ += vocabulary_->token_bytes(id);
    starts_.push_back(static_cast<uint32_t>(bytes_.size()));
  }
}

Ids Tokenizer::encode_prompt(std::string_view text) const {
  check_utf8(text);
  Ids ids = encode_escaped(text);
  ids.erase(ids.begin(),
            std::find_if(ids.begin(), ids.end(), [this](int32_t id) { return id != bos_id_; }));
  return with_bos(std::move(ids));
}

std::string Tokenizer::escape(std::string_view text) const {
  check_utf8(text);
  std::string marked;
  for (size_t place = 0; place < text.size(); ++place) {
    if (specials_.starts_one(text.substr(place))) marked += kEscape;
    marked += text[place];
  }
  return marked;
}

Ids Tokenizer::encode_escaped(std::string_view text) const {
  Ids ids;
  bool first = true;
  for (const TokenFinder::Part& outer : early_.split(text)) {
    for (const TokenFinder::Part& part :
         outer.id == kNoId ? late_.split(outer.text) : std::vector{outer}) {
      if (part.id != kNoId) ids.push_back(part.id);
      const std::string plain = replaced(part.text, {&kEscape, 1}, "");
      if (!plain.empty()) vocabulary_->encode(plain, first, ids);
      first = false;
    }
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
  if (bos_id_ != kNoId && (ids.empty() || ids[0] != bos_id_)) ids.insert(ids.begin(), bos_id_);
  return ids;
}

std::string_view Tokenizer::token_bytes(int32_t id) const {
  if (static_cast<size_t>(id) >= vocab_size) return {};
  return std::string_view(bytes_).substr(starts_[id], starts_[id + 1] - starts_[id]);
}

}  // namespace ane_llama
