#include "file/archive.h"

#include <zip.h>

#include <memory>

#include "error.h"

namespace ane_llama {
namespace {

constexpr const char* kUnreadableZip = "a zip in it cannot be read";

std::string read_entry(zip_t* zip, zip_int64_t index, zip_uint64_t size) {
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(zip, index, 0),
                                                                zip_fclose);
  require(file != nullptr, kUnreadableZip);
  std::string content(size, '\0');
  const zip_int64_t count = zip_fread(file.get(), content.data(), size);
  require(count == static_cast<zip_int64_t>(size), kUnreadableZip);
  // Reading up to the end is what checks the entry's CRC.
  char beyond = 0;
  require(zip_fread(file.get(), &beyond, 1) == 0, kUnreadableZip);
  return content;
}

}  // namespace

Files unzip(std::string_view bytes) {
  constexpr zip_uint64_t kMostBytes = 1U << 28U;  // many times the largest tokenizer
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr);
  require(source != nullptr, kUnreadableZip);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> zip(
      zip_open_from_source(source, ZIP_RDONLY, nullptr), zip_discard);
  if (!zip) zip_source_free(source);
  require(zip != nullptr, kUnreadableZip);

  Files files;
  zip_uint64_t total = 0;
  for (zip_int64_t index = 0; index < zip_get_num_entries(zip.get(), 0); ++index) {
    zip_stat_t entry;
    require(zip_stat_index(zip.get(), index, 0, &entry) == 0, kUnreadableZip);
    require(entry.size <= kMostBytes - total, kUnreadableZip);
    total += entry.size;
    files[entry.name] = read_entry(zip.get(), index, entry.size);
  }
  return files;
}

std::string_view array_bytes(const Files& files, const std::string& name, const std::string& kind) {
  const auto found = files.find(name + ".npy");
  require(found != files.end(), "its drafter lacks an array");
  const std::string_view bytes = found->second;
  constexpr size_t kBinaryPrefix = 10;  // the header's text starts after it
  const std::string_view header = bytes.substr(0, bytes.find('\n', kBinaryPrefix));
  const std::string layout = "'" + kind + "', 'fortran_order': False";
  require(header.size() < bytes.size() && header.find(layout) != std::string_view::npos,
          "its drafter has an array of another type");
  return bytes.substr(header.size() + 1);
}

}  // namespace ane_llama
