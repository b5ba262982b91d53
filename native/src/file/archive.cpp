#include "file/archive.h"

#include <zip.h>

#include <memory>

#include "error.h"

namespace ane_llama {

Files unzip(std::string_view bytes) {
  constexpr zip_uint64_t kMostBytes = 1U << 28U;  // many times the largest tokenizer
  const char* unreadable = "a zip in it cannot be read";
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr);
  require(source != nullptr, unreadable);
  const std::unique_ptr<zip_t, decltype(&zip_discard)> zip(
      zip_open_from_source(source, ZIP_RDONLY, nullptr), zip_discard);
  if (!zip) zip_source_free(source);
  require(zip != nullptr, unreadable);

  Files files;
  zip_uint64_t total = 0;
  for (zip_int64_t index = 0; index < zip_get_num_entries(zip.get(), 0); ++index) {
    zip_stat_t entry;
    require(zip_stat_index(zip.get(), index, 0, &entry) == 0 && entry.size <= kMostBytes - total,
            unreadable);
    total += entry.size;
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen_index(zip.get(), index, 0), zip_fclose);
    std::string& content = files[entry.name] = std::string(entry.size, '\0');
    char beyond = 0;  // reading up to the end is what checks the entry's CRC
    require(file &&
                zip_fread(file.get(), content.data(), entry.size) ==
                    static_cast<zip_int64_t>(entry.size) &&
                zip_fread(file.get(), &beyond, 1) == 0,
            unreadable);
  }
  return files;
}

std::string_view array_bytes(const Files& files, const std::string& name, const std::string& kind) {
  const auto found = files.find(name + ".npy");
  require(found != files.end(), "its drafter lacks an array");
  const std::string_view bytes = found->second;
  const std::string_view header =
      bytes.substr(0, bytes.find('\n', 10));  // the first ten bytes are not text
  require(header.size() < bytes.size() &&
              header.find("'" + kind + "', 'fortran_order': False") != std::string_view::npos,
          "its drafter has an array of another type");
  return bytes.substr(header.size() + 1);
}

}  // namespace ane_llama
