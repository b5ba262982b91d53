#include "file/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "file/crc32.h"

namespace ane_llama {
namespace {

constexpr uint64_t kChunk = 1U << 18U;

}  // namespace

Bytes Bytes::of(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return {{owner, owner->data()}, owner->size()};
}

Bytes Bytes::from(size_t start) const {
  require(start <= size, kEndsEarly);
  return {{data, data.get() + start}, size - start};
}

File::File(const std::string& path, const char* advice)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    const std::string cause = std::generic_category().message(errno);
    throw Error(ANE_LLAMA_BAD_FILE, "cannot read " + path + ": " + cause + ". " + advice);
  }
  struct stat status = {};
  is_regular = fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode);
  if (is_regular) size = status.st_size;
}

File::~File() { close(descriptor_); }

void File::read(uint64_t start, uint64_t count, std::string& bytes) const {
  require(start <= size && count <= size - start, kEndsEarly);
  bytes.resize(count);
  for (uint64_t done = 0; done < count;) {
    const ssize_t got = pread(descriptor_, &bytes[done], std::min(count - done, kChunk),
                              static_cast<off_t>(start + done));
    require(got > 0 || (got < 0 && errno == EINTR), "it cannot be read to its end");
    done += std::max<ssize_t>(got, 0);
  }
}

uint32_t File::crc(uint64_t start, uint64_t end, uint32_t value) const {
  for (std::string bytes; start < end; start += bytes.size()) {
    read(start, std::min(end - start, kChunk), bytes);
    value = crc32_of(bytes, value);
  }
  return value;
}

Bytes File::map(uint64_t start, uint64_t count, bool is_scattered) const {
  require(start <= size && count <= size - start, kEndsEarly);
  if (count == 0) return {};
  const uint64_t lead = start % sysconf(_SC_PAGESIZE);
  const uint64_t length = lead + count;
  void* first =
      mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_, static_cast<off_t>(start - lead));
  if (first == MAP_FAILED) throw std::bad_alloc();
  if (is_scattered) madvise(first, length, MADV_RANDOM);
  const auto unmap = [first, length](const char* /*bytes*/) { munmap(first, length); };
  return {{static_cast<const char*>(first) + lead, unmap}, count};
}

}  // namespace ane_llama
