// JSON. A key that is absent reads as null, and a value of the wrong type is damage.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ane_llama {

// How to write a value. The default is Python's json.dumps, with ensure_ascii off.
struct JsonStyle {
  size_t indent = 0;  // 0 for one line
  size_t margin = 0;  // before each line but the first
  bool compact = false;
  bool python_constants = false;  // True, False and None
  bool python_strings = false;    // in single quotes
};

std::string json_quoted(std::string_view text);

// To a list of items between commas, which may be empty.
inline void append_item(std::string_view item, std::string& items) {
  items.append(items.empty() ? "" : ", ").append(item);
}

class Json {
 public:
  enum class Kind : uint8_t { kNull, kBoolean, kNumber, kText, kList, kObject };
  struct Node {
    Kind kind = Kind::kNull;
    std::string text = "null";  // a text's value, or how any other scalar was spelled
    std::vector<std::string> keys;
    std::vector<Node> items;
  };

  Json() = default;
  static Json parse(std::string_view text);
  // The value at the start of `rest`, which moves past it. It may have Python's constants and
  // strings.
  static Json parse_start(std::string_view& rest);
  // For a caller's text, where a fault is a bad argument and not damage.
  static Json parse_argument(std::string_view text, const std::string& name);

  Json operator[](std::string_view key) const;
  bool has(std::string_view key) const { return (*this)[key].node_ != nullptr; }
  std::vector<Json> items() const;
  std::vector<std::pair<std::string_view, Json>> members() const;

  Kind kind() const { return node_ ? node_->kind : Kind::kNull; }
  bool is_null() const { return kind() == Kind::kNull; }
  bool is_text() const { return kind() == Kind::kText; }
  bool is_list() const { return kind() == Kind::kList; }
  bool is_object() const { return kind() == Kind::kObject; }
  bool is(std::string_view other) const { return is_text() && text() == other; }

  std::string_view text() const;
  std::string_view text_or(std::string_view otherwise) const {
    return is_null() ? otherwise : text();
  }
  double number() const;
  int32_t integer(int32_t least, int32_t most) const;
  size_t count() const;  // a whole number that is not negative
  std::optional<bool> flag() const;
  bool is_true() const { return flag().value_or(false); }

  std::string written(const JsonStyle& style = {}) const;

 private:
  explicit Json(std::shared_ptr<const Node> node) : node_(std::move(node)) {}
  Json child(size_t index) const { return Json({node_, &node_->items[index]}); }

  std::shared_ptr<const Node> node_;
};

}  // namespace ane_llama
