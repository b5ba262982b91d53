// What the files beside a tokenizer say about it. ane_llama/tokenizers/settings.py is the
// reference.
#pragma once

#include "file/archive.h"
#include "file/json.h"
#include "text/added_tokens.h"

namespace ane_llama {

AddedToken added_token(const Json& fields);

// The classes of transformers that have rules of their own.
enum class TokenizerClass : uint8_t { kNone, kLlama, kGemma, kGpt2, kQwen2, kQwen35 };

class TokenizerSettings {
 public:
  TokenizerSettings(const Files& files, bool byte_level);

  std::optional<bool> flag(const char* key) const { return value(key).flag(); }
  // Where the class puts SentencePiece's leading space: "always", "first" or "never".
  std::string_view prepend_scheme() const;
  // Empty leaves it to the vocabulary's file.
  std::optional<bool> adds_bos() const;
  std::string named(std::string_view key) const;
  // In the order that decides their ids. `own` are those that the tokenizer's file lists.
  std::vector<AddedToken> tokens_to_add(const AddedTokens& own) const;

  bool has_class() const { return kind != TokenizerClass::kNone; }

  TokenizerClass kind = TokenizerClass::kNone;
  AddedTokens added;

 private:
  Json value(const char* key) const { return specials_.has(key) ? specials_[key] : config_[key]; }
  void read_named();

  Json config_, specials_;
  bool lists_added_;
  std::vector<std::pair<std::string, AddedToken>> named_;
  std::vector<AddedToken> extra_;
};

}  // namespace ane_llama
