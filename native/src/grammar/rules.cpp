#include "grammar/rules.h"

#include <algorithm>
#include <utility>

namespace ane_llama {

Error too_complex() {
  return bad_argument("the schema is too complex to enforce. Use a simpler one.");
}

Rule Rules::add(Node node) {
  constexpr size_t kMostRules = 1 << 20;
  if (nodes_.size() == kMostRules) throw too_complex();
  nodes_.push_back(std::move(node));
  return static_cast<Rule>(nodes_.size() - 1);
}

Rule Rules::one_of(std::string_view ranges, std::string_view except) {
  Node node{Kind::kByte};
  while (!ranges.empty()) {
    const size_t length = ranges.size() > 2 && ranges[1] == '-' ? 3 : 1;
    const size_t last = static_cast<uint8_t>(ranges[length - 1]);
    for (size_t byte = static_cast<uint8_t>(ranges[0]); byte <= last; ++byte) node.bytes.set(byte);
    ranges.remove_prefix(length);
  }
  for (const char byte : except) node.bytes.reset(static_cast<uint8_t>(byte));
  return add(std::move(node));
}

Rule Rules::text(std::string_view bytes) {
  std::vector<Rule> parts;
  for (const char& byte : bytes) parts.push_back(one_of({&byte, 1}));
  return sequence(std::move(parts));
}

Rule Rules::repeat(Rule part, uint64_t least, uint64_t most) {
  return least > most ? choice({}) : add({Kind::kRepeat, {part}, least, most});
}

Rule Rules::any_order(std::vector<Rule> items, uint64_t required, Rule separator) {
  items.push_back(separator);
  return add({Kind::kAnyOrder, std::move(items), required});
}

std::vector<bool> Rules::satisfiable() const {
  std::vector<bool> found(nodes_.size());
  const auto is_found = [&found](Rule rule) -> bool { return found[rule]; };
  const auto fits = [&](const Node& node) {
    const std::vector<Rule>& parts = node.parts;
    if (node.kind == Kind::kByte) return node.bytes.any();
    if (node.kind == Kind::kChoice) return std::any_of(parts.begin(), parts.end(), is_found);
    if (node.kind == Kind::kRepeat) return node.least == 0 || is_found(parts[0]);
    if (node.kind != Kind::kAnyOrder) return std::all_of(parts.begin(), parts.end(), is_found);
    for (size_t index = 0; index + 1 < parts.size(); ++index) {
      if ((node.least >> index & 1U) != 0 && !is_found(parts[index])) return false;
    }
    return std::any_of(parts.begin(), parts.end() - 1, is_found);
  };
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (size_t rule = 0; rule < nodes_.size(); ++rule) {
      if (!found[rule] && fits(nodes_[rule])) found[rule] = has_grown = true;
    }
  }
  return found;
}

}  // namespace ane_llama
