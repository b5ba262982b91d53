#include "file/container.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <map>

namespace ane_llama {
namespace {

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
  Table table(unsigned field, uint32_t index) const {
    return {bytes_, element(field, index, kOffsetBytes)};
  }
  std::string_view text(unsigned field) const {
    return count(field) == 0 ? std::string_view()
                             : bytes_.substr(element(field, 0, 1), count(field));
  }

 private:
  static constexpr uint64_t kOffsetBytes = 4;  // also of a vector's count
  static constexpr uint64_t kVtableHeaderBytes = 4;

  // The field's place, or 0 if it is absent.
  uint64_t find(unsigned field) const {
    const uint64_t vtable = start_ - static_cast<int64_t>(number_at<int32_t>(bytes_, start_));
    const uint64_t entry = kVtableHeaderBytes + field * sizeof(uint16_t);
    const auto vtable_bytes = number_at<uint16_t>(bytes_, vtable);
    if (entry >= vtable_bytes) return 0;
    const auto offset = number_at<uint16_t>(bytes_, vtable + entry);
    return offset == 0 ? 0 : start_ + offset;
  }
  uint64_t element(unsigned field, uint32_t index, uint64_t width) const {
    require(index < count(field), kEndsEarly);
    return table(field).start_ + kOffsetBytes + index * width;
  }

  std::string_view bytes_;
  uint64_t start_;
};

// Field numbers in ExecuTorch's program.fbs, by table.
constexpr unsigned kProgramPlans = 1;
constexpr unsigned kProgramSegments = 4;
constexpr unsigned kProgramConstants = 5;
constexpr unsigned kPlanName = 0;
constexpr unsigned kPlanValues = 2;
constexpr unsigned kPlanOutputs = 4;
constexpr unsigned kValueType = 0;
constexpr unsigned kValueContent = 1;
constexpr unsigned kStringText = 0;
constexpr unsigned kTensorSizes = 2;
constexpr unsigned kTensorBuffer = 5;
constexpr unsigned kConstantsSegment = 0;
constexpr unsigned kConstantsOffsets = 1;
constexpr unsigned kSegmentOffset = 0;
constexpr uint8_t kTensorType = 5;

// A constant method's text, or the bytes of its uint8 tensor.
Bytes constant_of(const Table& method, const File& file, std::string_view program) {
  const Table value = method.table(kPlanValues, method.number<uint32_t>(kPlanOutputs, 0));
  const Table content = value.table(kValueContent);
  if (value.number<uint8_t>(kValueType) != kTensorType) {
    return Bytes::of(std::string(content.text(kStringText)));
  }
  const Table root(program, 0);
  const Table constants = root.table(kProgramConstants);
  const Table segment = root.table(kProgramSegments, constants.number<uint32_t>(kConstantsSegment));
  const uint64_t segment_start = program.size() + segment.number<uint64_t>(kSegmentOffset);
  const auto buffer = content.number<uint32_t>(kTensorBuffer);
  const auto offset = constants.number<uint64_t>(kConstantsOffsets, buffer);
  return file.map(segment_start + offset, content.number<uint32_t>(kTensorSizes, 0));
}

// The values of our methods, by name.
std::map<std::string, Bytes> constant_methods(const File& file, std::string_view program) {
  constexpr std::string_view kOurs = "ane_llama_";
  constexpr size_t kMostMethods = 16;
  const Table root(program, 0);
  require(root.count(kProgramPlans) > 0, "it has no method");
  std::map<std::string, Bytes> found;
  for (uint32_t index = 0; index < root.count(kProgramPlans); ++index) {
    const Table method = root.table(kProgramPlans, index);
    const std::string name(method.text(kPlanName));
    if (name.substr(0, kOurs.size()) != kOurs) continue;
    require(found.size() < kMostMethods, "it has too many methods");
    found[name] = constant_of(method, file, program);
  }
  return found;
}

std::string hex(uint32_t crc) {
  std::array<char, sizeof("ffffffff")> digits{};
  static_cast<void>(std::snprintf(digits.data(), digits.size(), "%08x", crc));
  return digits.data();
}

bool intact(const File& file, std::string_view program) {
  constexpr std::string_view kMark = "file-crc32:";
  constexpr size_t kDigits = 8;
  const size_t mark = program.find(kMark);
  if (mark == std::string_view::npos) return false;
  const size_t digits = mark + kMark.size();
  const uint32_t crc = file.crc(digits + kDigits, file.size, file.crc(0, digits));
  return program.substr(digits, kDigits) == hex(crc);
}

// The file up to its segments, where the weights are.
std::string read_program(const File& file, const std::string& path) {
  // Places in the header.
  constexpr size_t kIdentifier = 4;
  constexpr size_t kExtension = 8;
  constexpr size_t kSegmentsStart = 24;
  constexpr size_t kSegmentsSize = 32;
  constexpr uint64_t kHeaderBytes = 40;
  std::string header;
  file.read(0, std::min(file.size, kHeaderBytes), header);
  const auto has = [&header](std::string_view magic, size_t place) {
    return header.substr(place, magic.size()) == magic;
  };
  if (header.size() < kHeaderBytes || !has("ET", kIdentifier)) {
    throw Error(
        ANE_LLAMA_BAD_FILE,
        path + " is not a .pte. It may be a folder, an empty file, a web page, a Git LFS " +
            "pointer or a checkpoint. Download it again, or make one with `ane-llama export`.");
  }
  uint64_t end = file.size;
  if (has("eh00", kExtension)) {
    end = number_at<uint64_t>(header, kSegmentsStart);
    const auto segments_size = number_at<uint64_t>(header, kSegmentsSize);
    require(end <= file.size && segments_size <= file.size - end, "it is cut off");
  }
  std::string program;
  file.read(0, end, program);
  return program;
}

}  // namespace

Contents read_contents(const std::string& path, const OpenOptions& options) {
  const File file(path, "Give the path of a .pte that `ane-llama export` wrote.");
  const std::string program = read_program(file, path);
  std::map<std::string, Bytes> methods = constant_methods(file, program);
  if (methods.empty()) {
    throw Error(ANE_LLAMA_UNSUPPORTED,
                path + " has no ane-llama signature: another exporter wrote it, or it is " +
                    "damaged. Export the checkpoint with `ane-llama export`.");
  }
  // The version comes first: another format may have other checksums.
  const Json signature = Json::parse(methods["ane_llama_signature"].view());
  Signature::check_version(signature, path);
  options.report(0);
  require(options.skips_checksum || intact(file, program), "it does not match its checksum");
  options.report(kChecksumShare);

  Signature parsed = Signature::parse(signature);
  EmbeddingTable& table = parsed.table;
  const size_t table_bytes = parsed.vocab_size * table.layers * table.row_bytes();
  table.rows = file.map(file.size - table_bytes, table_bytes, /*is_scattered=*/true);
  const std::string checksum(methods["ane_llama_file_checksum"].view());
  return {std::move(parsed), methods["ane_llama_digest"], methods["ane_llama_drafter"],
          std::string(methods["ane_llama_chat"].view()),
          checksum + ":" + std::to_string(file.size)};
}

}  // namespace ane_llama
