// Text to ids and back, by the digest that export made of the tokenizer. It knows no model and no
// library: docs/runner-contract.md has all the rules.
#pragma once

#include <unordered_map>

#include "tokenizer/added_tokens.h"
#include "tokenizer/steps.h"
#include "tokenizer/word_model.h"

namespace ane_llama {

struct Tags {
  std::string opening, closing;
};

class Tokenizer {
 public:
  // `rows` is the size of the model's embedding.
  Tokenizer(const Tables& digest, size_t rows);

  // With special tokens read, and exactly one leading BOS where the model uses one.
  Ids encode_prompt(std::string_view text) const;
  // Marks the special tokens typed in a text, so that `encode_escaped` keeps them as text.
  std::string escape(std::string_view text) const;
  Ids encode_escaped(std::string_view text, bool first = true) const;
  Ids with_bos(Ids ids) const;
  // Nothing for a special token or a spare row of the head.
  std::string_view token_bytes(int32_t id) const;
  // Nothing for a token that is not special.
  std::string_view special_name(int32_t id) const;
  // The one whose name begins the text, which is not empty; or null.
  const AddedToken* special_at(std::string_view text) const { return specials_.longest(text); }
  bool holds_special_name(std::string_view text) const;
  const TokenTexts& texts() const { return texts_; }

  size_t vocab_size = 0;
  Ids stop_ids;
  bool adds_space = false;
  // Around reasoning: those that the template or the vocabulary has, and those and the usual ones.
  std::vector<Tags> own_think_tags, think_tags;

 private:
  std::vector<TokenFinder::Part> split_at_added_tokens(std::string_view text) const;

  TokenTexts texts_;
  Steps steps_;
  WordModel model_;
  size_t rows_;
  int32_t bos_id_;
  std::unordered_map<int32_t, std::string> special_names_;
  TokenFinder specials_, early_, late_;
};

}  // namespace ane_llama
