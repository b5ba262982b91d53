// Arrays that are read where they lie, by a list of them in JSON. Nothing is read ahead, so an
// index that comes from a file is checked as it is used.
#pragma once

#include <array>
#include <type_traits>

#include "file/file.h"
#include "file/json.h"

namespace ane_llama {

using Shape = std::vector<size_t>;

template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(Bytes bytes) : bytes_(std::move(bytes)) {}

  size_t size() const { return bytes_.size / sizeof(T); }
  bool empty() const { return size() == 0; }
  const T* begin() const { return reinterpret_cast<const T*>(bytes_.data.get()); }
  const T* end() const { return begin() + size(); }
  const T& operator[](size_t index) const {
    require(index < size(), "a table of it has an index out of range");
    return begin()[index];
  }
  // For an array whose rows have that many values.
  template <size_t kColumns>
  Array<std::array<T, kColumns>> rows() const {
    return Array<std::array<T, kColumns>>(bytes_);
  }

 private:
  Bytes bytes_;
};

struct Dtypes {
  struct Type {
    std::string_view name;  // NumPy's
    size_t bytes;
  };
  static constexpr Type kHalf = {"float16", 2};

  template <class T>
  static constexpr Type of() {
    if (std::is_same_v<T, float>) return {"float32", sizeof(T)};
    if (sizeof(T) == sizeof(uint8_t)) return {"uint8", sizeof(T)};
    if (sizeof(T) == sizeof(int32_t)) return {std::is_signed_v<T> ? "int32" : "uint32", sizeof(T)};
    return {std::is_signed_v<T> ? "int64" : "uint64", sizeof(T)};
  }
  static constexpr Type of_floats(bool half) { return half ? kHalf : of<float>(); }
};

class Arrays {
 public:
  Arrays() = default;
  Arrays(Json listed, Bytes data) : listed_(std::move(listed)), data_(std::move(data)) {}

  bool has(std::string_view name) const { return listed_.has(name); }
  Shape shape(std::string_view name) const;
  Bytes bytes(std::string_view name, Dtypes::Type type) const;
  // It must have this shape.
  Bytes bytes(std::string_view name, Dtypes::Type type, const Shape& wanted) const;
  template <class T>
  Array<T> get(std::string_view name) const {
    return Array<T>(bytes(name, Dtypes::of<T>()));
  }
  template <class T>
  Array<T> get_or_empty(std::string_view name) const {
    return has(name) ? get<T>(name) : Array<T>();
  }

 private:
  Json listed_;
  Bytes data_;
};

// The other way: arrays to write, and their list.
class ArrayWriter {
 public:
  static constexpr size_t kAlignment = 64;

  // Room for the values, which is valid until the next call.
  char* add(const std::string& name, Dtypes::Type type, const Shape& shape);
  // The JSON of those added since the last call.
  std::string take_list();
  const std::string& data() const { return data_; }

 private:
  std::string list_, data_;
};

// As ane_llama/pte/tables.py writes them.
struct Tables {
  explicit Tables(const Bytes& bytes);

  Json fields;
  Arrays arrays;
};

}  // namespace ane_llama
