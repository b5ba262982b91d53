#include "file/container.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>

namespace ane_llama {
namespace {

constexpr const char* kEndsEarly = "it ends too early";

// Read and not mapped, so that the weights do not count as our memory.
class File {
 public:
  explicit File(const std::string& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) {
      throw Error(ANE_LLAMA_BAD_FILE,
                  "cannot read " + path + ": " + std::generic_category().message(errno) +
                      ". Give the path of a .pte that `ane-llama export` wrote.");
    }
    struct stat status = {};
    if (fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode)) size = status.st_size;
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  void read(uint64_t start, uint64_t count, std::string& bytes) const {
    require(start <= size && count <= size - start, kEndsEarly);
    bytes.resize(count);
    for (uint64_t done = 0; done < count;) {
      const ssize_t got = pread(descriptor_, &bytes[done], std::min(count - done, kChunk),
                                static_cast<off_t>(start + done));
      require(got > 0 || (got < 0 && errno == EINTR), "it cannot be read to its end");
      done += std::max<ssize_t>(got, 0);
    }
  }

  uLong crc(uint64_t start, uint64_t end, uLong value = 0) const {
    for (std::string bytes; start < end; start += bytes.size()) {
      read(start, std::min(end - start, kChunk), bytes);
      value = crc32(value, reinterpret_cast<const Bytef*>(bytes.data()),
                    static_cast<uInt>(bytes.size()));
    }
    return value;
  }

  uint64_t size = 0;

 private:
  static constexpr uint64_t kChunk = 1U << 18U;
  int descriptor_;
};

template <class T>
T number_at(std::string_view bytes, uint64_t place) {
  require(place <= bytes.size() && sizeof(T) <= bytes.size() - place, kEndsEarly);
  T value;
  std::memcpy(&value, &bytes[place], sizeof(T));
  return value;
}

// A FlatBuffers table, read by field number with every offset checked. The wheel has no header for
// the schema.
class Table {
 public:
  // The table that the offset at `place` leads to.
  Table(std::string_view bytes, uint64_t place)
      : bytes_(bytes), start_(place + number_at<uint32_t>(bytes, place)) {}

  template <class T>
  T number(unsigned field) const {
    const uint64_t place = find(field);
    return place == 0 ? 0 : number_at<T>(bytes_, place);
  }
  uint32_t count(unsigned field) const {
    return find(field) == 0 ? 0 : number_at<uint32_t>(bytes_, table(field).start_);
  }
  template <class T>
  T number(unsigned field, uint32_t index) const {
    return number_at<T>(bytes_, element(field, index, sizeof(T)));
  }
  Table table(unsigned field) const { return {bytes_, find(field)}; }
  Table table(unsigned field, uint32_t index) const { return {bytes_, element(field, index, 4)}; }
  std::string_view text(unsigned field) const {
    return count(field) == 0 ? std::string_view()
                             : bytes_.substr(element(field, 0, 1), count(field));
  }

 private:
  uint64_t find(unsigned field) const {
    const uint64_t layout = start_ - static_cast<int64_t>(number_at<int32_t>(bytes_, start_)),
                   slot = 4 + 2 * field;
    const uint16_t offset =
        slot < number_at<uint16_t>(bytes_, layout) ? number_at<uint16_t>(bytes_, layout + slot) : 0;
    return offset == 0 ? 0 : start_ + offset;
  }
  uint64_t element(unsigned field, uint32_t index, uint64_t width) const {
    require(index < count(field), kEndsEarly);
    return table(field).start_ + 4 + index * width;
  }

  std::string_view bytes_;
  uint64_t start_;
};

// The values of our methods. Field numbers follow ExecuTorch's program.fbs.
Files constant_methods(const File& file, std::string_view program) {
  constexpr uint8_t kTensor = 5;
  const Table root(program, 0);
  Files found;
  require(root.count(1) > 0, "it has no method");
  for (uint32_t index = 0; index < root.count(1); ++index) {
    const Table method = root.table(1, index);
    if (method.text(0).substr(0, 10) != "ane_llama_") continue;
    require(found.size() < 16, "it has too many methods");
    const Table value = method.table(2, method.number<uint32_t>(4, 0)), content = value.table(1);
    std::string& bytes = found[std::string(method.text(0))];
    if (value.number<uint8_t>(0) == kTensor) {
      const Table constants = root.table(5), segment = root.table(4, constants.number<uint32_t>(0));
      const auto offset = constants.number<uint64_t>(1, content.number<uint32_t>(5));
      file.read(program.size() + segment.number<uint64_t>(0) + offset,
                content.number<uint32_t>(2, 0), bytes);
    } else {
      bytes = content.text(0);
    }
  }
  return found;
}

std::string hex(uLong crc) {
  std::array<char, 9> digits{};
  return {digits.data(),
          static_cast<size_t>(std::snprintf(digits.data(), digits.size(), "%08lx", crc))};
}

bool intact(const File& file, std::string_view program) {
  constexpr std::string_view kMark = "file-crc32:";
  constexpr size_t kDigits = 8;
  const size_t mark = program.find(kMark);
  if (mark == std::string_view::npos) return false;
  const size_t digits = mark + kMark.size();
  const uLong crc = file.crc(digits + kDigits, file.size, file.crc(0, digits));
  return program.substr(digits, kDigits) == hex(crc);
}

}  // namespace

Contents read_contents(const std::string& path) {
  constexpr uint64_t kHeader = 40;
  const File file(path);
  std::string program;
  file.read(0, std::min(file.size, kHeader), program);
  if (program.size() < kHeader || program.substr(4, 2) != "ET") {
    throw Error(
        ANE_LLAMA_BAD_FILE,
        path + " is not a .pte. It may be a folder, an empty file, a web page, a Git LFS " +
            "pointer or a checkpoint. Download it again, or make one with `ane-llama export`.");
  }
  const bool has_segments = program.substr(8, 4) == "eh00";
  const uint64_t base = has_segments ? number_at<uint64_t>(program, 24) : file.size;
  require(
      base <= file.size && (!has_segments || number_at<uint64_t>(program, 32) <= file.size - base),
      "it is cut off");
  file.read(0, base, program);

  Files methods = constant_methods(file, program);
  if (methods.empty()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                path + " has no ane-llama signature: another exporter wrote it, or it is " +
                    "damaged. Export the checkpoint with `ane-llama export`.");
  }
  // The version comes first: another format may have other checksums.
  const std::string& signature = methods["ane_llama_signature"];
  Signature::check_version(signature, path);
  require(intact(file, program), "it does not match its checksum");
  const auto unzipped = [&methods](const char* name) {
    return methods[name].empty() ? Files() : unzip(methods[name]);
  };
  return {Signature::parse(signature), unzipped("ane_llama_tokenizer"),
          unzipped("ane_llama_drafter"), methods["ane_llama_chat"]};
}

}  // namespace ane_llama
