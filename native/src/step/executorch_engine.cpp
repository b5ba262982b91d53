// The same source serves XNNPACK and Core ML: a backend registers itself when it is linked.
#include <executorch/extension/data_loader/mmap_data_loader.h>
#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "step/engine.h"
#include "step/values.h"

namespace ane_llama {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::TensorImpl;
using executorch::extension::MallocMemoryAllocator;
using executorch::extension::MmapDataLoader;

// ExecuTorch returns a bare code, and gives the reason in its log.
thread_local std::string logged;

void keep_errors(et_timestamp_t /*time*/, et_pal_log_level_t level, const char* /*file*/,
                 const char* /*function*/, size_t /*line*/, const char* message, size_t length) {
  if (level == kFatal || (level == kError && logged.size() < 400))
    logged.append("; ").append(message, length);
}

// ExecuTorch asserts on some damage, which in a file with no checksum of the whole can get this
// far.
thread_local bool in_our_call = false;

struct OurCall {
  OurCall() {
    logged.clear();
    in_our_call = true;
  }
  ~OurCall() { in_our_call = false; }
};

void stop() {
  if (in_our_call) throw Damage("ExecuTorch found a fault in it" + logged);
  static_cast<void>(std::fprintf(stderr, "ExecuTorch stopped%s\n", logged.c_str()));
  std::abort();
}

void start_runtime() {
  et::register_pal(et::PalImpl::create(nullptr, stop, nullptr, nullptr, keep_errors, nullptr,
                                       nullptr, __FILE__));
  et::runtime_init();
}

class ExecuTorchEngine : public Engine {
 public:
  ExecuTorchEngine(std::string path, const Signature& signature)
      : path_(std::move(path)),
        core_ml_(signature.backend == "coreml"),
        loader_(loaded(MmapDataLoader::from(path_.c_str(), MmapDataLoader::MlockConfig::NoMlock))),
        program_(
            loaded(et::Program::load(&loader_, et::Program::Verification::InternalConsistency))),
        arenas_(plan_memory()),
        planned_({arenas_.data(), arenas_.size()}),
        memory_(&allocator_, &planned_, &temporary_),
        method_(load_method(signature)),
        outputs_(method_.outputs_size()) {}

  const Tensors& run(const Tensors& inputs) override {
    const OurCall call;
    for (size_t index = 0; index < inputs.size(); ++index) {
      inputs_[index].set_data(inputs[index]);
      check(method_.set_input(executorch::aten::Tensor(&inputs_[index]), index), "run");
    }
    check(method_.execute(), "run");
    for (size_t index = 0; index < outputs_.size(); ++index) {
      outputs_[index] = method_.get_output(index).toTensor().mutable_data_ptr();
    }
    return outputs_;
  }

 private:
  void check(et::Error code, const char* action) const {
    if (code == et::Error::Ok) return;
    const char* advice = core_ml_
                             ? "Check the free disk space, and run `ane-llama inspect` on the file."
                             : "Copy it again, or export it again with this release.";
    throw Error(
        code == et::Error::MemoryAllocationFailed ? ANE_LLAMA_OUT_OF_MEMORY : ANE_LLAMA_FAILED,
        std::string("ExecuTorch could not ") + action + " " + path_ + " (error " +
            std::to_string(static_cast<int>(code)) + logged + "). " + advice);
  }

  template <class T>
  T loaded(et::Result<T> result) const {
    check(result.error(), "load");
    return std::move(*result);
  }

  std::vector<et::Span<uint8_t>> plan_memory() {
    const et::MethodMeta meta = loaded(program_.method_meta("forward"));
    std::vector<et::Span<uint8_t>> arenas;
    for (size_t index = 0; index < meta.num_memory_planned_buffers(); ++index) {
      const int64_t bytes = loaded(meta.memory_planned_buffer_size(index));
      require(bytes >= 0, "its network's sizes are out of range");
      arenas.emplace_back(reinterpret_cast<uint8_t*>(buffers_.emplace_back(bytes).data()),
                          static_cast<size_t>(bytes));
    }
    return arenas;
  }

  // The host sizes its buffers by the signature, so the network must agree with that.
  et::Method load_method(const Signature& signature) {
    const et::MethodMeta meta = loaded(program_.method_meta("forward"));
    const auto inputs = signature.input_shapes(), outputs = signature.output_shapes();
    const ScalarType dtype = signature.half ? ScalarType::Half : ScalarType::Float;
    const char* otherwise = "its signature does not describe its network";
    const auto expect = [otherwise](et::Result<et::TensorInfo> info,
                                    const std::vector<size_t>& shape, ScalarType type) {
      const auto same = [](size_t ours, int32_t its) { return ours == static_cast<size_t>(its); };
      require(info.ok() && info->scalar_type() == type &&
                  std::equal(shape.begin(), shape.end(), info->sizes().begin(), info->sizes().end(),
                             same),
              otherwise);
    };
    require(meta.num_inputs() == inputs.size() && meta.num_outputs() == outputs.size(), otherwise);
    for (size_t index = 0; index < outputs.size(); ++index)
      expect(meta.output_tensor_meta(index), outputs[index], dtype);
    for (size_t index = 0; index < inputs.size(); ++index) {
      const ScalarType type = index == 0 ? ScalarType::Int : dtype;
      expect(meta.input_tensor_meta(index), inputs[index], type);
      std::vector<int32_t>& sizes = sizes_.emplace_back(inputs[index].begin(), inputs[index].end());
      inputs_.emplace_back(type, static_cast<ssize_t>(sizes.size()), sizes.data());
    }
    return loaded(program_.load_method("forward", &memory_));
  }

  std::string path_;
  bool core_ml_;
  std::deque<std::vector<int32_t>> sizes_;
  std::deque<TensorImpl> inputs_;
  std::vector<Buffer> buffers_;
  MmapDataLoader loader_;
  et::Program program_;
  std::vector<et::Span<uint8_t>> arenas_;
  et::HierarchicalAllocator planned_;
  MallocMemoryAllocator allocator_, temporary_;
  et::MemoryManager memory_;
  et::Method method_;
  Tensors outputs_;
};

}  // namespace

std::unique_ptr<Engine> open_executorch(const std::string& path, const Signature& signature) {
  static std::once_flag started;
  std::call_once(started, start_runtime);
  const OurCall call;
  const bool core_ml = signature.backend == "coreml";
  if (et::get_backend_class(core_ml ? "CoreMLBackend" : "XnnpackBackend") == nullptr) {
    throw Error(
        ANE_LLAMA_UNSUPPORTED,
        path +
            (core_ml
                 ? " is for Core ML, which this build lacks: it runs only on Apple systems. Export "
                   "with "
                   "`--backend xnnpack`, or use the emulator of `ane-llama run`."
                 : " is for XNNPACK, which this build lacks. Link ExecuTorch's XNNPACK backend."));
  }
  return std::make_unique<ExecuTorchEngine>(path, signature);
}

}  // namespace ane_llama
