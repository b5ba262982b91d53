#include "file/tables.h"

#include <utility>

namespace ane_llama {
namespace {

constexpr const char* kOtherArray = "an array of it is missing, or has another type or shape";

}  // namespace

Shape Arrays::shape(std::string_view name) const {
  Shape found;
  for (const Json& size : listed_[name]["shape"].items()) found.push_back(size.count());
  return found;
}

Bytes Arrays::bytes(std::string_view name, Dtypes::Type type) const {
  require(listed_[name]["dtype"].is(type.name), kOtherArray);
  Bytes found = data_.from(listed_[name]["offset"].count());
  size_t count = type.bytes;
  for (const size_t size : shape(name)) {
    require(!__builtin_mul_overflow(count, size, &count), kEndsEarly);
  }
  require(count <= found.size, kEndsEarly);
  require(reinterpret_cast<uintptr_t>(found.data.get()) % type.bytes == 0, kOtherArray);
  found.size = count;
  return found;
}

Bytes Arrays::bytes(std::string_view name, Dtypes::Type type, const Shape& wanted) const {
  require(shape(name) == wanted, kOtherArray);
  return bytes(name, type);
}

char* ArrayWriter::add(const std::string& name, Dtypes::Type type, const Shape& shape) {
  const size_t offset = data_.size();
  size_t count = type.bytes;
  std::string sizes;
  for (const size_t size : shape) {
    count *= size;
    append_item(std::to_string(size), sizes);
  }
  append_item(json_quoted(name) + R"(: {"dtype": )" + json_quoted(type.name) + R"(, "shape": [)" +
                  sizes + R"(], "offset": )" + std::to_string(offset) + "}",
              list_);
  data_.resize(offset + (count + kAlignment - 1) / kAlignment * kAlignment);
  return data_.data() + offset;
}

std::string ArrayWriter::take_list() { return "{" + std::exchange(list_, "") + "}"; }

Tables::Tables(const Bytes& bytes) {
  constexpr std::string_view kTablesMagic = "ANETABLE";
  require(bytes.view().substr(0, kTablesMagic.size()) == kTablesMagic, "its tables cannot be read");
  const auto index_size = number_at<uint64_t>(bytes.view(), kTablesMagic.size());
  const Bytes index = bytes.from(kTablesMagic.size() + sizeof(index_size));
  const Bytes data = index.from(index_size);
  fields = Json::parse(index.view().substr(0, index_size));
  arrays = {fields["arrays"], data};
}

}  // namespace ane_llama
