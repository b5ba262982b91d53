// Where ExecuTorch gets the file's bytes, and its memory.
#pragma once

#include <executorch/runtime/core/data_loader.h>
#include <executorch/runtime/core/memory_allocator.h>

#include <algorithm>
#include <exception>
#include <memory>

#include "file/file.h"
#include "open_options.h"

namespace ane_llama {

// Each segment is mapped until ExecuTorch frees it. A backend asks for a piece just before it
// compiles it, so this is also where the opening reports its progress.
class MappedLoader : public executorch::runtime::DataLoader {
 public:
  using Buffer = executorch::runtime::FreeableBuffer;
  template <class T>
  using Result = executorch::runtime::Result<T>;

  MappedLoader(const std::string& path, const OpenOptions& options)
      : file_(path, "Open it again."), options_(&options) {}

  // ExecuTorch may be built without exceptions, so one waits for `throw_its_failure`.
  Result<Buffer> load(size_t offset, size_t size, const SegmentInfo& /*segment*/) const override {
    try {
      const double share =
          std::min(static_cast<double>(loaded_) / static_cast<double>(file_.size), 1.0);
      if (options_ != nullptr) options_->report(kChecksumShare + (1 - kChecksumShare) * share);
      loaded_ += size;
      auto* bytes = new Bytes(file_.map(offset, size));
      const auto unmap = [](void* owner, void* /*data*/, size_t /*size*/) {
        delete static_cast<Bytes*>(owner);
      };
      return Buffer(bytes->data.get(), size, unmap, bytes);
    } catch (...) {
      failure_ = std::current_exception();
      return executorch::runtime::Error::AccessFailed;
    }
  }
  Result<size_t> size() const override { return static_cast<size_t>(file_.size); }

  void throw_its_failure() const {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }
  // The options are not used after this.
  void finish() {
    throw_its_failure();
    std::exchange(options_, nullptr)->report(1);
  }

 private:
  File file_;
  const OpenOptions* options_;
  mutable size_t loaded_ = 0;
  mutable std::exception_ptr failure_;
};

class HeapAllocator : public executorch::runtime::MemoryAllocator {
 public:
  HeapAllocator() : MemoryAllocator(0, nullptr) {}

  void* allocate(size_t size, size_t alignment) override {
    size_t space = size + alignment;
    void* start =
        space < size ? nullptr : blocks_.emplace_back(new (std::nothrow) char[space]).get();
    return start == nullptr ? nullptr : std::align(alignment, size, start, space);
  }
  void reset() override { blocks_.clear(); }

 private:
  std::vector<std::unique_ptr<char[]>> blocks_;
};

}  // namespace ane_llama
