// A grammar over bytes and special tokens, as it is being written.
#pragma once

#include <bitset>
#include <string_view>

#include "error.h"

namespace ane_llama {

using Rule = int32_t;
// A byte, or this plus the id of a special token.
using Symbol = int32_t;
constexpr Symbol kBytes = 256;

class Rules {
 public:
  static constexpr uint64_t kEndless = UINT64_MAX;
  static constexpr size_t kMostInAnyOrder = 64;

  enum class Kind : uint8_t { kByte, kSpecial, kSequence, kChoice, kRepeat, kAnyOrder };
  struct Node {
    Kind kind;
    std::vector<Rule> parts = {};  // of kAnyOrder, the last is the separator
    uint64_t least = 0;            // of kAnyOrder, a bit for each item that must come
    uint64_t most = 0;             // of kSpecial, its symbol
    std::bitset<kBytes> bytes = {};
  };

  // `ranges` is like "a-z_". A hyphen that is first stands for itself.
  Rule one_of(std::string_view ranges, std::string_view except = "");
  Rule text(std::string_view bytes);
  Rule special(int32_t id) {
    return add({Kind::kSpecial, {}, 0, static_cast<uint64_t>(kBytes) + id});
  }
  Rule sequence(std::vector<Rule> parts) { return add({Kind::kSequence, std::move(parts)}); }
  Rule choice(std::vector<Rule> ways) { return add({Kind::kChoice, std::move(ways)}); }
  Rule repeat(Rule part, uint64_t least, uint64_t most);
  Rule optional(Rule part) { return repeat(part, 0, 1); }
  // One or more of the items, each once at most.
  Rule any_order(std::vector<Rule> items, uint64_t required, Rule separator);
  // Adds to a choice, so that a rule can refer to itself.
  void add_way(Rule choice, Rule way) { nodes_[choice].parts.push_back(way); }

  const Node& operator[](Rule rule) const { return nodes_[rule]; }
  // For each rule, whether any text fits it.
  std::vector<bool> satisfiable() const;

 private:
  Rule add(Node node);

  std::vector<Node> nodes_;
};

Error too_complex();

}  // namespace ane_llama
