// Reading JSON with Jansson. A key that is absent reads as null, and a value of the wrong type is
// damage.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

struct json_t;

namespace ane_llama {

// A JSON file may start with it.
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

class Json {
 public:
  Json() = default;
  static Json parse(std::string_view text);

  Json operator[](const char* key) const;
  bool has(const char* key) const { return (*this)[key].value_ != nullptr; }
  std::vector<Json> items() const;
  std::vector<std::pair<std::string_view, Json>> members() const;

  bool is_null() const;
  bool is_text() const;
  bool is_list() const;
  bool is_object() const;
  bool is(std::string_view other) const { return is_text() && text() == other; }

  std::string_view text() const;
  std::string_view text_or(std::string_view otherwise) const {
    return is_null() ? otherwise : text();
  }
  double number() const;
  int32_t integer(int32_t least, int32_t most) const;
  std::optional<bool> flag() const;  // settings also spell one as 0 or 1, or in quotes

 private:
  Json(std::shared_ptr<json_t> root, json_t* value) : root_(std::move(root)), value_(value) {}
  std::shared_ptr<json_t> root_;
  json_t* value_ = nullptr;
};

}  // namespace ane_llama
