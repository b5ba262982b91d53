#include "file/json.h"

#include <jansson.h>

#include <cmath>

#include "error.h"

namespace ane_llama {

Json Json::parse(std::string_view text) {
  if (text.substr(0, kByteOrderMark.size()) == kByteOrderMark) {
    text.remove_prefix(kByteOrderMark.size());
  }
  json_error_t error;
  // Tokenizers' settings hold integers beyond 64 bits.
  json_t* root =
      json_loadb(text.data(), text.size(), JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &error);
  require(root != nullptr, "its JSON cannot be read");
  return {std::shared_ptr<json_t>(root, json_decref), root};
}

Json Json::operator[](const char* key) const { return {root_, json_object_get(value_, key)}; }

std::vector<Json> Json::items() const {
  require(is_null() || is_list(), "its JSON lacks a list");
  std::vector<Json> found(json_array_size(value_));
  for (size_t i = 0; i < found.size(); ++i) found[i] = {root_, json_array_get(value_, i)};
  return found;
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
  require(is_null() || is_object(), "its JSON lacks an object");
  std::vector<std::pair<std::string_view, Json>> found;
  found.reserve(json_object_size(value_));
  for (void* at = json_object_iter(value_); at != nullptr; at = json_object_iter_next(value_, at)) {
    found.emplace_back(json_object_iter_key(at), Json(root_, json_object_iter_value(at)));
  }
  return found;
}

bool Json::is_null() const { return value_ == nullptr || json_is_null(value_); }
bool Json::is_text() const { return json_is_string(value_); }
bool Json::is_list() const { return json_is_array(value_); }
bool Json::is_object() const { return json_is_object(value_); }

std::string_view Json::text() const {
  require(is_text(), "its JSON lacks a text");
  return {json_string_value(value_), json_string_length(value_)};
}

double Json::number() const {
  require(json_is_number(value_), "its JSON lacks a number");
  return json_number_value(value_);
}

int32_t Json::integer(int32_t least, int32_t most) const {
  const double found = number();
  require(found >= least && found <= most && found == std::floor(found),
          "its JSON has a number out of range");
  return static_cast<int32_t>(found);
}

std::optional<bool> Json::flag() const {
  if (is_null()) return std::nullopt;
  if (is_text()) return text().substr(0, 1) == "t" || text().substr(0, 1) == "T";
  return json_is_boolean(value_) ? json_is_true(value_) : integer(0, 1) == 1;
}

}  // namespace ane_llama
