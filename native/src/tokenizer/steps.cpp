#include "tokenizer/steps.h"

#include <algorithm>

#include "file/signature.h"
#include "text/unicode.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/normal_form.h"
#include "tokenizer/pattern.h"

namespace ane_llama {
namespace {

using Words = std::vector<Word>;

template <class Change>
Steps::Step changing_text(Change change) {
  return [change](const Word& word, Words& words) {
    words.push_back({change(word.text), word.first});
  };
}

Steps::Step prepending(const Json& step) {
  return changing_text([step, unless = step["unless"].items()](const std::string& text) {
    const auto begins = [&text](const Json& start) { return starts_with(text, start.text_or("")); };
    const bool wanted =
        begins(step["before"]) && std::none_of(unless.begin(), unless.end(), begins);
    return wanted ? std::string(step["text"].text()) + text : text;
  });
}

Steps::Step replacing(const Pattern& pattern, const std::string& with) {
  return changing_text([pattern, with](std::string_view text) {
    std::string result;
    size_t done = 0;
    for (const auto& [start, end] : pattern.find_all(text)) {
      result.append(text.substr(done, start - done)).append(with);
      done = end;
    }
    return result.append(text.substr(done));
  });
}

Steps::Step splitting(const Pattern& pattern, std::string_view behaviour, bool invert) {
  const bool removed = behaviour == "Removed";
  const bool contiguous = behaviour == "Contiguous";
  const bool with_previous = behaviour == "MergedWithPrevious";
  const bool with_next = behaviour == "MergedWithNext";
  return [=](const Word& word, Words& words) {
    size_t done = 0;
    bool last_matched = false;
    const auto take = [&](size_t end, bool matched) {
      if (end == done) return;
      bool joins = matched ? with_previous : with_next;
      if (matched == last_matched) joins = contiguous;
      const std::string text = word.text.substr(done, end - done);
      if (joins && done > 0) {
        words.back().text += text;
      } else if (!removed || !matched) {
        words.push_back({text, word.first && done == 0});
      }
      done = end;
      last_matched = matched;
    };
    for (const auto& [start, end] : pattern.find_all(word.text)) {
      take(start, invert);
      take(end, !invert);
    }
    take(word.text.size(), invert);
  };
}

Steps::Step spelling_bytes(const Array<int32_t>& codes) {
  return changing_text([codes](std::string_view text) {
    std::string spelled;
    for (const char byte : text) append_character(codes[static_cast<uint8_t>(byte)], spelled);
    return spelled;
  });
}

Steps::Step finding_added(const Tables& digest) {
  auto finder = std::make_shared<TokenFinder>(digest.arrays);
  for (const Json& stored : digest.fields["added"].items()) {
    if (!stored.has("normalized")) continue;
    AddedToken token(stored, "normalized");
    if (token.special) token.id = kNoId;
    finder->add(std::move(token));
  }
  return [finder](Word word, Words& words) {
    for (const TokenFinder::Part& part : finder->split(word.text)) {
      words.push_back({std::string(part.text), word.first, part.id});
      word.first = false;
    }
  };
}

// SentencePiece's rules, in a trie that is darts-clone's double array.
class Rewriter {
 public:
  explicit Rewriter(const Arrays& arrays)
      : tokens_(arrays),
        trie_(arrays.get<uint32_t>("rewrite_trie")),
        texts_(arrays.get<char>("rewrite_texts")) {}

  std::string operator()(std::string_view text) const {
    std::string result;
    while (!text.empty()) {
      const size_t kept = tokens_.unsplit_length(text);
      auto [length, place] = kept == 0 ? longest_rule(text) : Rule{0, 0};
      if (length == 0) {
        length = std::max(kept, first_character(text).size());
        result += text.substr(0, length);
      } else {
        while (texts_[place] != '\0') result += texts_[place++];
      }
      text.remove_prefix(length);
    }
    return result;
  }

 private:
  struct Rule {
    size_t length, replacement;
  };

  Rule longest_rule(std::string_view text) const {
    constexpr uint32_t kLabel = 0x800000FF;
    constexpr uint32_t kEndsRule = 0x100;
    constexpr uint32_t kJumpsFar = 0x200;
    const auto jump = [](uint32_t unit) {
      return unit >> 10U << ((unit & kJumpsFar) != 0 ? 8 : 0);
    };
    Rule found = {0, 0};
    uint32_t node = jump(trie_[0]);
    for (size_t length = 1; length <= text.size(); ++length) {
      const auto byte = static_cast<uint8_t>(text[length - 1]);
      const uint32_t unit = trie_[node ^ byte];
      if ((unit & kLabel) != byte) break;
      node ^= byte ^ jump(unit);
      if ((unit & kEndsRule) != 0) found = {length, trie_[node] & INT32_MAX};
    }
    return found;
  }

  TokenTexts tokens_;
  Array<uint32_t> trie_;
  Array<char> texts_;
};

Steps::Step step_of(const Json& step, const Tables& digest) {
  const std::string name(step["step"].text());
  const Arrays& arrays = digest.arrays;
  const auto pattern = [&] { return Pattern(arrays, step["pattern"].count()); };
  if (name == "prepend") return prepending(step);
  if (name == "replace") return replacing(pattern(), std::string(step["text"].text()));
  if (name == "split")
    return splitting(pattern(), step["behavior"].text(), step["invert"].is_true());
  if (name == "spell_bytes") return spelling_bytes(arrays.get<int32_t>("byte_codes"));
  if (name == "find_added") return finding_added(digest);
  if (name == "rewrite") return changing_text(Rewriter(arrays));
  if (name != "normalize") throw unknown_to_this_release("tokenizer has the step '" + name + "'");
  return changing_text(
      [form = NormalForm(arrays, step)](std::string_view text) { return form.of(text); });
}

}  // namespace

Steps::Steps(const Tables& digest) {
  for (const Json& step : digest.fields["steps"].items()) {
    steps_.emplace_back(step_of(step, digest), step["first_only"].is_true());
  }
}

std::vector<Word> Steps::words_of(Word whole) const {
  const auto is_nothing = [](const Word& word) { return word.text.empty() && word.id == kNoId; };
  Words words;
  if (!is_nothing(whole)) words.push_back(std::move(whole));
  for (const auto& [step, first_only] : steps_) {
    Words finer;
    for (Word& word : words) {
      if (word.id != kNoId || (first_only && !word.first)) {
        finer.push_back(std::move(word));
      } else {
        step(std::move(word), finer);
      }
    }
    finer.erase(std::remove_if(finer.begin(), finer.end(), is_nothing), finer.end());
    words = std::move(finer);
  }
  return words;
}

}  // namespace ane_llama
