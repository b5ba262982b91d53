// Text to ids and back, from the tokenizer that a .pte stores. ane_llama/tokenizers/tokenizer.py is
// the reference.
#pragma once

#include "text/vocabulary.h"

namespace ane_llama {

class Tokenizer {
 public:
  // `rows` is the size of the model's embedding.
  Tokenizer(const Files& files, size_t rows);

  // With special tokens read, and exactly one leading BOS where the model uses one.
  Ids encode_prompt(std::string_view text) const;
  // Marks the special tokens typed in a text, so that `encode_escaped` keeps them as text.
  std::string escape(std::string_view text) const;
  Ids encode_escaped(std::string_view text) const;
  Ids with_bos(Ids ids) const;
  // Nothing for a special token or a spare row of the head.
  std::string_view token_bytes(int32_t id) const;
  // Nothing for a token that is not special.
  std::string_view special_name(int32_t id) const;
  bool holds_special_name(std::string_view text) const;

  size_t vocab_size = 0;
  Ids stop_ids;
  bool adds_space = false;

 private:
  void index_added_tokens();
  // kNoId if there is none of that name.
  int32_t special_id(const std::string& name) const;
  int32_t find_bos_id() const;
  Ids find_stop_ids() const;
  void index_token_bytes();
  std::vector<TokenFinder::Part> split_at_added_tokens(std::string_view text) const;

  std::unique_ptr<Vocabulary> vocabulary_;
  size_t rows_;
  int32_t bos_id_ = kNoId;
  std::map<std::string, int32_t> special_ids_;
  TokenFinder specials_;
  TokenFinder early_;
  TokenFinder late_;
  std::string bytes_;  // of all tokens, end to end
  std::vector<uint32_t> starts_;
};

}  // namespace ane_llama
