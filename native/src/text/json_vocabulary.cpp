// tokenizer.json: byte-level, or converted from SentencePiece.
#include <algorithm>

#include "text/bpe.h"
#include "text/splitting.h"
#include "text/unicode.h"
#include "text/vocabulary.h"

namespace ane_llama {
namespace {

Json step_named(const Json& stage, std::string_view type) {
  for (const Json& step : steps_of(stage)) {
    if (step["type"].is(type)) return step;
  }
  return {};
}

bool is_byte_level(const Json& spec) { return !step_named(spec["decoder"], "ByteLevel").is_null(); }

bool drops_first_space(const Json& decoder) {
  const Json strip = step_named(decoder, "Strip");
  if (!strip.is_null()) return strip["content"].is(" ") && strip["start"].number() > 0;
  const Json meta = step_named(decoder, "Metaspace");
  return !meta.is_null() && !meta["prepend_scheme"].is("never") &&
         meta["add_prefix_space"].flag().value_or(true);
}

int32_t first_special_id(const Json& post_processor) {
  const Json step = step_named(post_processor, "TemplateProcessing");
  const std::vector<Json> parts = step["single"].items();
  if (parts.empty() || !parts[0].has("SpecialToken")) return kNoId;
  const std::string name(parts[0]["SpecialToken"]["id"].text());
  const std::vector<Json> ids = step["special_tokens"][name.c_str()]["ids"].items();
  return ids.empty() ? kNoId : ids[0].integer(0, kMostIds - 1);
}

bool only_marks_spaces(const Json& step) {
  if (step["type"].is("Replace")) return step["pattern"]["String"].is(" ");
  if (step["type"].is("Metaspace")) return !step["split"].flag().value_or(true);
  return step["type"].is("Prepend");
}

bool splits_at_marks(const Json& step) {
  const Json regex = step["pattern"]["Regex"];
  return step["type"].is("Split") && regex.is_text() &&
         regex.text().find(R"(\p{M})") == std::string_view::npos;
}

// Models are trained with the file's steps. So the class only supplies what a file lacks, or
// applies a stated setting of the leading space.
bool takes_class_rules(const Json& spec, const TokenizerSettings& settings) {
  if (!settings.has_class() || spec["model"]["ignore_merges"].flag().value_or(false)) return false;
  std::vector<Json> steps = steps_of(spec["normalizer"]);
  for (const Json& step : steps_of(spec["pre_tokenizer"])) steps.push_back(step);
  const bool states_prefix = settings.flag("add_prefix_space").has_value();
  if (settings.kind == TokenizerClass::kLlama) {
    const bool states_spaces = states_prefix || settings.flag("legacy").has_value();
    return states_spaces && std::all_of(steps.begin(), steps.end(), only_marks_spaces);
  }
  if (settings.kind == TokenizerClass::kQwen35 &&
      std::any_of(steps.begin(), steps.end(), splits_at_marks)) {
    return true;  // the file was saved by Qwen2's class, which the published config names
  }
  const bool only_gpt2s_split = steps.size() == 1 && steps[0]["type"].is("ByteLevel") &&
                                steps[0]["use_regex"].flag().value_or(true);
  const bool only_vocabulary = spec["added_tokens"].items().empty();  // from vocab.json and merges
  const bool sets_prefix = settings.kind == TokenizerClass::kGpt2 && states_prefix;
  return only_gpt2s_split && (only_vocabulary || sets_prefix);
}

class JsonVocabulary : public Vocabulary {
 public:
  JsonVocabulary(const Files& files, const Json& spec)
      : Vocabulary(files, is_byte_level(spec)), byte_level_(is_byte_level(spec)) {
    finds_words = true;
    read_model(spec["model"]);
    if (takes_class_rules(spec, settings)) {
      use_class_rules(spec);
    } else {
      read_rules(spec);
    }
    read_added(spec["added_tokens"]);
    bos_id = first_special_id(spec["post_processor"]);
  }

  void encode(std::string_view text, bool first, Ids& ids) const override {
    std::string whole(text);
    if (first && keeps_space_ && starts_with(text, " ")) whole.insert(0, " ");
    whole = normalize(std::move(whole));
    for (const TokenFinder::Part& part : words_.split(whole)) {
      if (part.id != kNoId) ids.push_back(part.id);
      if (!part.text.empty()) encode_run({std::string(part.text), first}, ids);
      first = false;
    }
  }

  std::string token_bytes(int32_t id) const override {
    const auto found = added.find(id);
    const std::string token =
        found == added.end() ? std::string(spellings_[id]) : spelling(found->second);
    if (!byte_level_) return sentencepiece_bytes(token);
    return id < size ? byte_level_bytes(token) : token;
  }

 private:
  using Pair = std::pair<int32_t, int32_t>;

  void read_model(const Json& model) {
    if (!model.has("merges")) {
      throw unsupported_step(model["type"].text_or("a model other than BPE"));
    }
    for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
      if (!model[key].text_or("").empty()) throw unsupported_step(key);
    }
    std::vector<std::string> by_id;
    for (const auto& [token, number] : model["vocab"].members()) {
      const size_t id = number.integer(0, kMostIds - 1);
      by_id.resize(std::max(by_id.size(), id + 1));
      by_id[id] = token;
    }
    spellings_.assign(std::move(by_id));
    size = spellings_.size();
    for (const Json& merge : model["merges"].items()) read_merge(merge);
    std::stable_sort(merges_.begin(), merges_.end(),
                     [](const auto& a, const auto& b) { return a.first < b.first; });

    const auto on = [&](const char* key) { return model[key].flag().value_or(false); };
    unknown_ = spellings_.find(model["unk_token"].text_or(""));
    fuses_unknown_ = on("fuse_unk");
    has_bytes_ = on("byte_fallback");
    takes_whole_words_ = on("ignore_merges");
  }

  void read_merge(const Json& merge) {
    std::string_view left, right;
    if (merge.is_text()) {
      left = merge.text().substr(0, merge.text().find(' '));
      right = merge.text().substr(std::min(left.size() + 1, merge.text().size()));
    } else if (const std::vector<Json> halves = merge.items(); halves.size() == 2) {
      left = halves[0].text();
      right = halves[1].text();
    }
    const Pair pair(spellings_.find(left), spellings_.find(right));
    const auto rank = static_cast<int32_t>(merges_.size());
    const int32_t joined = spellings_.find(std::string(left).append(right));
    merges_.emplace_back(pair, Merge{rank, joined});
  }

  void read_rules(const Json& spec) {
    for (const Json& step : steps_of(spec["normalizer"])) {
      normalizers_.push_back(normalizer_of(step));
    }
    for (const Json& step : steps_of(spec["pre_tokenizer"])) {
      pre_tokenizers_.push_back(pre_tokenizer_of(step));
    }
    adds_space = !byte_level_ && drops_first_space(spec["decoder"]);
  }

  void use_class_rules(const Json& spec) {
    const bool prefix = settings.flag("add_prefix_space").value_or(false);
    const bool with_marks = settings.kind == TokenizerClass::kQwen35;
    if (settings.kind == TokenizerClass::kLlama) {
      pre_tokenizers_ = {metaspace(kMetaspace, settings.prepend_scheme(), /*splits=*/false)};
      adds_space = settings.prepend_scheme() != "never";
      // The class would swallow a text's own leading space, which this file keeps.
      keeps_space_ = adds_space && !step_named(spec["normalizer"], "Prepend").is_null();
    } else if (settings.kind == TokenizerClass::kQwen2 || with_marks) {
      normalizers_ = {[](std::string_view text) {
        return normalized(text, /*composed=*/true, /*compatible=*/false);
      }};
      pre_tokenizers_ = {isolating(word_pattern(1, with_marks)), byte_level(prefix, /*splits=*/false)};
    } else {
      pre_tokenizers_ = {byte_level(prefix, /*splits=*/true)};
    }
  }

  // As in the tokenizers library, a token keeps the id that it has, or else gets the next free one.
  void read_added(const Json& listed) {
    std::map<std::string, int32_t> known;
    const auto add = [&](const AddedToken& token) {
      if (token.content.empty()) return;
      int32_t id = spellings_.find(token.content);
      if (id == kNoId) {
        const int32_t after_added = added.empty() ? 0 : added.rbegin()->first + 1;
        id = std::max(spellings_.count(), after_added);
      }
      known.emplace(token.content, id);
      added[known[token.content]] = token;
    };
    AddedTokens own;
    for (const Json& fields : listed.items()) {
      const AddedToken token = added_token(fields);
      own[fields["id"].integer(0, kMostIds - 1)] = token;
      if (!settings.has_class()) add(token);
    }
    for (const AddedToken& token : settings.tokens_to_add(own)) add(token);
    for (auto [id, token] : added) {
      token.content = spelling(token);
      if (token.is_normalized()) words_.add(token, token.special ? kNoId : id);
    }
  }

  std::string normalize(std::string text) const {
    for (const Normalizer& step : normalizers_) text = step(text);
    return text;
  }
  std::string spelling(const AddedToken& token) const {
    return token.is_normalized() ? normalize(token.content) : token.content;
  }

  void encode_run(const Word& run, Ids& ids) const {
    std::vector<Word> words = {run};
    for (const PreTokenizer& step : pre_tokenizers_) {
      std::vector<Word> finer;
      for (Word& word : words) step(std::move(word), finer);
      words = std::move(finer);
    }
    const auto merge_of = [this](int32_t left, int32_t right) { return find_merge({left, right}); };
    for (const Word& word : words) {
      const int32_t whole = takes_whole_words_ ? spellings_.find(word.text) : kNoId;
      merge_pairs(whole == kNoId ? symbols_of(word.text) : Ids{whole}, merge_of, ids);
    }
  }

  // Of a pair that is listed twice, the later counts.
  Merge find_merge(Pair pair) const {
    const auto after = std::partition_point(
        merges_.begin(), merges_.end(), [pair](const auto& merge) { return merge.first <= pair; });
    if (after == merges_.begin() || std::prev(after)->first != pair) return {0, kNoId};
    return std::prev(after)->second;
  }

  Ids symbols_of(std::string_view word) const {
    Ids symbols;
    bool was_unknown = false;
    for (; !word.empty(); word.remove_prefix(first_character(word).size())) {
      Ids own = {spellings_.find(first_character(word))};
      if (own[0] == kNoId && has_bytes_) own = byte_ids(first_character(word));
      const bool unknown = std::count(own.begin(), own.end(), kNoId) > 0;
      const bool is_fused = was_unknown && fuses_unknown_;
      if (!unknown) {
        symbols.insert(symbols.end(), own.begin(), own.end());
      } else if (unknown_ != kNoId && !is_fused) {
        symbols.push_back(unknown_);
      }
      was_unknown = unknown;
    }
    return symbols;
  }

  Ids byte_ids(std::string_view character) const {
    const std::string_view digits = "0123456789ABCDEF";
    Ids ids;
    for (const uint8_t byte : character) {
      const std::string name = std::string("<0x") + digits[byte / 16] + digits[byte % 16] + ">";
      ids.push_back(spellings_.find(name));
    }
    return ids;
  }

  Spellings spellings_;
  std::vector<std::pair<Pair, Merge>> merges_;  // sorted by pair
  std::vector<Normalizer> normalizers_;
  std::vector<PreTokenizer> pre_tokenizers_;
  TokenFinder words_;
  int32_t unknown_ = kNoId;
  bool byte_level_;
  bool fuses_unknown_ = false;
  bool has_bytes_ = false;
  bool takes_whole_words_ = false;
  bool keeps_space_ = false;
};

}  // namespace

std::unique_ptr<Vocabulary> json_vocabulary(const Files& files, std::string_view data) {
  return std::make_unique<JsonVocabulary>(files, Json::parse(data));
}

}  // namespace ane_llama
