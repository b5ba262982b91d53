#include "tokenizer/tokenizer.h"

#include <algorithm>

#include "text/unicode.h"

namespace ane_llama {
namespace {

void check_utf8(std::string_view text) {
  if (!is_utf8(text)) throw bad_argument("the text is not valid. Give it as UTF-8.");
}

void append_tags(const Json& stored, std::vector<Tags>& all) {
  for (const Json& pair : stored.items()) {
    const std::vector<Json> tags = pair.items();
    require(tags.size() == 2 && !tags[0].is("") && !tags[1].is(""), "its tokenizer lacks a tag");
    all.push_back({std::string(tags[0].text()), std::string(tags[1].text())});
  }
}

}  // namespace

Tokenizer::Tokenizer(const Tables& digest, size_t rows)
    : texts_(digest.arrays),
      steps_(digest),
      model_(digest),
      rows_(rows),
      bos_id_(digest.fields["bos_id"].integer(kNoId, INT32_MAX)),
      specials_(digest.arrays),
      early_(digest.arrays),
      late_(digest.arrays) {
  const Json& fields = digest.fields;
  require(bos_id_ < static_cast<int32_t>(rows), "its tokenizer belongs to another model");
  vocab_size = texts_.size();
  adds_space = fields["adds_space"].is_true();
  for (const Json& id : fields["stop_ids"].items()) stop_ids.push_back(id.integer(0, INT32_MAX));
  append_tags(fields["think_tags"], own_think_tags);
  think_tags = own_think_tags;
  append_tags(fields["usual_think_tags"], think_tags);
  for (const Json& stored : fields["added"].items()) {
    const AddedToken token(stored, "text");
    if (stored.has("pass")) (stored["pass"].integer(1, 2) == 1 ? early_ : late_).add(token);
    if (!token.special) continue;
    special_names_[token.id] = token.content;
    specials_.add(token);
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
    if (special_at(text.substr(place)) != nullptr) escaped += kEscape;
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

Ids Tokenizer::encode_escaped(std::string_view text, bool first) const {
  Ids ids;
  for (const TokenFinder::Part& part : split_at_added_tokens(text)) {
    const std::string plain = replaced(part.text, {&kEscape, 1}, "");
    for (const Word& word : steps_.words_of({plain, first, part.id})) {
      if (word.id != kNoId) {
        ids.push_back(word.id);
      } else {
        model_.encode(word.text, ids);
      }
    }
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
  if (static_cast<size_t>(id) >= vocab_size || special_names_.count(id) > 0) return {};
  return texts_[id];
}

std::string_view Tokenizer::special_name(int32_t id) const {
  const auto found = special_names_.find(id);
  return found == special_names_.end() ? std::string_view() : found->second;
}

bool Tokenizer::holds_special_name(std::string_view text) const {
  for (size_t place = 0; place < text.size(); ++place) {
    if (special_at(text.substr(place)) != nullptr) return true;
  }
  return false;
}

}  // namespace ane_llama
