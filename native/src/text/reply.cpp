#include "text/reply.h"

#include <algorithm>

namespace ane_llama {

Reply::Reply(const Tokenizer& tokenizer, const Ids& prompt, std::vector<std::string> stops,
             size_t expected_tokens)
    : tokenizer_(tokenizer), stops_(std::move(stops)), drops_space_(tokenizer.adds_space) {
  for (const int32_t token : prompt) append(token);
  text.clear();
  text.reserve(8 * expected_tokens);
  fragment_.reserve(4096);
}

void Reply::append(int32_t token) {
  const std::string_view bytes = tokenizer_.token_bytes(token);
  utf8_.push(bytes.substr(drops_space_ && starts_with(bytes, " ") ? 1 : 0), text);
  drops_space_ &= bytes.empty();
}

bool Reply::push(int32_t token) {
  append(token);
  size_t cut = std::string::npos;
  for (const std::string& stop : stops_) cut = std::min(cut, text.find(stop, sure_));
  if (cut != std::string::npos) {
    utf8_.flush(text);
    text.resize(sure_ = cut);
    return true;
  }
  const auto may_become = [this](const std::string& stop) {
    return starts_with(stop, std::string_view(text).substr(sure_));
  };
  while (sure_ < text.size() && std::none_of(stops_.begin(), stops_.end(), may_become)) ++sure_;
  return false;
}

void Reply::finish() {
  utf8_.flush(text);
  sure_ = text.size();
}

const std::string& Reply::take() {
  fragment_.assign(text, shown_, sure_ - shown_);
  shown_ = sure_;
  return fragment_;
}

}  // namespace ane_llama
