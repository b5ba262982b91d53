#include "tokenizer/word_model.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "file/signature.h"
#include "text/unicode.h"
#include "tokenizer/normal_form.h"

namespace ane_llama {
namespace {

// A merge is one number: the left id, then the right id, then its rank.
constexpr unsigned kIdBits = 21;
constexpr unsigned kRankBits = 22;

struct Merge {
  int32_t rank = 0;
  int32_t id = kNoId;  // for a pair that stays apart
};

// Joins the neighbours of lowest rank, the leftmost first, until none can be. `merge_of` gets two
// symbols and where the first begins.
template <class Symbol, class MergeOf>
void merge_pairs(std::vector<Symbol>& symbols, MergeOf merge_of) {
  const size_t end = symbols.size();
  // A linked list of the places that still hold a symbol.
  std::vector<size_t> next(end), previous(end + 1), starts(end + 1);
  for (size_t place = 0; place < end; ++place) {
    next[place] = place + 1;
    previous[place + 1] = place;
    starts[place + 1] = starts[place] + symbols[place].length;
  }
  // Rank, place, the pair's length as it was then, and what it becomes.
  using Candidate = std::tuple<int32_t, size_t, size_t, int32_t>;
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> queue;
  const auto offer = [&](size_t place) {
    if (next[place] == end) return;
    const Symbol& right = symbols[next[place]];
    const Merge merge = merge_of(symbols[place], right, starts[place]);
    if (merge.id != kNoId) {
      queue.emplace(merge.rank, place, symbols[place].length + right.length, merge.id);
    }
  };
  for (size_t place = 0; place < end; ++place) offer(place);
  while (!queue.empty()) {
    const auto [rank, place, length, id] = queue.top();
    queue.pop();
    const size_t right = next[place];
    const bool is_gone = symbols[place].length == 0 || right == end;
    if (is_gone || symbols[place].length + symbols[right].length != length) continue;
    symbols[place] = {id, length};
    symbols[right].length = 0;
    next[place] = next[right];
    previous[next[place]] = place;
    if (place > 0) offer(previous[place]);
    offer(place);
  }
  const auto is_merged = [](const Symbol& symbol) { return symbol.length == 0; };
  symbols.erase(std::remove_if(symbols.begin(), symbols.end(), is_merged), symbols.end());
}

}  // namespace

WordModel::WordModel(const Tables& digest)
    : texts_(digest.arrays),
      alphabet_(digest.arrays.get_or_empty<int32_t>("alphabet").rows<2>()),
      merges_(digest.arrays.get_or_empty<uint64_t>("merges")),
      merged_(digest.arrays.get_or_empty<int32_t>("merged")),
      ranks_(digest.arrays.get_or_empty<int32_t>("ranks")),
      byte_ids_(digest.arrays.get_or_empty<int32_t>("byte_ids")),
      scores_(digest.arrays.get_or_empty<float>("scores")),
      takes_whole_words_(digest.fields["model"]["whole_words"].is_true()),
      starts_from_bytes_(digest.fields["model"]["starts_from_bytes"].is_true()),
      fuses_unknown_(digest.fields["model"]["fuses_unknown"].is_true()) {
  const Json model = digest.fields["model"];
  const std::string kind(model["kind"].text());
  if (kind == "ranks") {
    kind_ = Kind::kRanks;
  } else if (kind == "unigram") {
    kind_ = Kind::kUnigram;
  } else if (kind != "merges") {
    throw unknown_to_this_release("tokenizer is of the kind '" + kind + "'");
  }
  if (model.has("unknown_id")) unknown_id_ = model["unknown_id"].integer(kNoId, INT32_MAX);
}

void WordModel::encode(std::string_view word, Ids& ids) const {
  if (kind_ == Kind::kMerges) {
    encode_by_merges(word, ids);
  } else if (const int32_t whole = whole_id(word); whole != kNoId) {
    ids.push_back(whole);
  } else {
    append_known(word, kind_ == Kind::kRanks ? joined_by_rank(word) : likeliest(word), ids);
  }
}

int32_t WordModel::as_piece(int32_t id) const {
  return static_cast<size_t>(id) < ranks_.size() && ranks_[id] != kNoId ? id : kNoId;
}

int32_t WordModel::whole_id(std::string_view text) const {
  return takes_whole_words_ ? as_piece(texts_.find(text)) : kNoId;
}

// With bytes, or the unknown token, in place of what has no id.
void WordModel::append_known(std::string_view word, const Symbols& symbols, Ids& ids) const {
  const auto has_id = [this](uint8_t byte) { return !byte_ids_.empty() && byte_ids_[byte] >= 0; };
  bool was_unknown = false;
  for (const Symbol& symbol : symbols) {
    const std::string_view text = word.substr(0, symbol.length);
    word.remove_prefix(text.size());
    const bool is_unknown = symbol.id == kNoId && !std::all_of(text.begin(), text.end(), has_id);
    if (symbol.id != kNoId) {
      ids.push_back(symbol.id);
    } else if (!is_unknown) {
      for (const char byte : text) ids.push_back(byte_ids_[static_cast<uint8_t>(byte)]);
    } else if (unknown_id_ != kNoId && !(was_unknown && fuses_unknown_)) {
      ids.push_back(unknown_id_);
    }
    was_unknown = is_unknown;
  }
}

void WordModel::encode_by_merges(std::string_view word, Ids& ids) const {
  Symbols symbols;
  for (std::string_view rest = word; !rest.empty(); rest.remove_prefix(symbols.back().length)) {
    const auto [code, length] = decode_first(rest);
    const auto* row = first_row(alphabet_, code);
    symbols.push_back({row != alphabet_.end() && (*row)[0] == code ? (*row)[1] : kNoId, length});
  }
  Ids letters;
  append_known(word, symbols, letters);
  symbols.clear();
  std::string text;
  for (const int32_t id : letters) {
    symbols.push_back({id, 1});
    if (takes_whole_words_) text += texts_[id];
  }
  if (const int32_t whole = whole_id(text); whole != kNoId) symbols = {{whole, 1}};

  // Of a pair that is listed twice, the later counts.
  merge_pairs(symbols, [this](const Symbol& left, const Symbol& right, size_t /*start*/) {
    const uint64_t pair = static_cast<uint64_t>(left.id) << kIdBits | right.id;
    const uint64_t* after =
        std::lower_bound(merges_.begin(), merges_.end(), (pair + 1) << kRankBits);
    if (after == merges_.begin() || after[-1] >> kRankBits != pair) return Merge{};
    const auto rank = static_cast<int32_t>(after[-1] - (pair << kRankBits));
    return Merge{rank, merged_[rank]};
  });
  for (const Symbol& symbol : symbols) ids.push_back(symbol.id);
}

WordModel::Symbols WordModel::joined_by_rank(std::string_view word) const {
  Symbols symbols;
  for (std::string_view rest = word; !rest.empty(); rest.remove_prefix(symbols.back().length)) {
    const size_t unsplit = texts_.unsplit_length(rest);
    const size_t length = std::max(unsplit, starts_from_bytes_ ? 1 : decode_first(rest).length);
    symbols.push_back({as_piece(texts_.find(rest.substr(0, length))), length, unsplit > 0});
  }
  merge_pairs(symbols, [&](const Symbol& left, const Symbol& right, size_t start) {
    if (left.is_frozen || right.is_frozen) return Merge{};
    const int32_t id = as_piece(texts_.find(word.substr(start, left.length + right.length)));
    return id == kNoId ? Merge{} : Merge{ranks_[id], id};
  });
  return symbols;
}

WordModel::Symbols WordModel::likeliest(std::string_view word) const {
  struct Path {
    float score = 0;
    Symbol last = {kNoId, 0};
  };
  std::vector<Path> best(word.size() + 1);  // by where it ends
  for (size_t start = 0; start < word.size();) {
    const auto offer = [&](int32_t id, size_t length) {
      const float score = best[start].score + scores_[id == kNoId ? unknown_id_ : id];
      Path& path = best[start + length];
      if (path.last.length == 0 || score > path.score) path = {score, {id, length}};
    };
    const size_t character = decode_first(word.substr(start)).length;
    bool is_known = false;
    texts_.for_each_start(word.substr(start), texts_.sorted(), [&](int32_t id, size_t length) {
      if (as_piece(id) == kNoId) return;
      offer(id, length);
      is_known = is_known || length == character;
    });
    if (!is_known) offer(kNoId, character);
    start += character;
  }
  Symbols symbols;
  for (size_t end = word.size(); end > 0; end -= symbols.back().length) {
    symbols.push_back(best[end].last);
  }
  std::reverse(symbols.begin(), symbols.end());
  return symbols;
}

}  // namespace ane_llama
