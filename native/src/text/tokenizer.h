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

  size_t vocab_size;
  Ids stop_ids;
  bool adds_space;

 private:
  std::unique_ptr<Vocabulary> vocabulary_;
  size_t rows_;
  int32_t bos_id_;
  TokenFinder specials_, early_, late_;
  std::string bytes_;  // of all tokens, end to end
  std::vector<uint32_t> starts_;
};

}  // namespace ane_llama
