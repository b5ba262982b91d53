// The same source serves XNNPACK and Core ML: a backend registers itself when it is linked.
//
// It includes only headers that ExecuTorch's Apple frameworks ship, which lack the extensions' data
// loaders and allocators.
#include <executorch/runtime/backend/backend_options_map.h>
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>

#include "step/engine.h"
#include "step/executorch_memory.h"
#include "step/values.h"

#ifdef ANE_LLAMA_STATIC_COREML
// The backend registers itself in a static initializer, and a linker drops an archive's object
// file that nothing refers to. This function is in that file. The framework has no header for it.
namespace executorch::backends::coreml {
class CoreMLBackendDelegate {
 public:
  static CoreMLBackendDelegate* get_registered_delegate() noexcept;
};
}  // namespace executorch::backends::coreml
#endif

namespace ane_llama {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::TensorImpl;

// ExecuTorch returns a bare code, and gives the reason in its log. This is empty without the
// hooks, and with Apple's release frameworks, which log nothing.
thread_local std::string logged;

void keep_errors(et_timestamp_t /*time*/, et_pal_log_level_t level, const char* /*file*/,
                 const char* /*function*/, size_t /*line*/, const char* message, size_t length) {
  constexpr size_t kMostBytes = 400;
  const bool is_kept = level == kFatal || (level == kError && logged.size() < kMostBytes);
  if (is_kept) logged.append("; ").append(message, length);
}

// ExecuTorch asserts on some faults of a program that a checksum cannot show.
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

ScalarType scalar_type(Dtype dtype) {
  if (dtype == Dtype::kInt32) return ScalarType::Int;
  return dtype == Dtype::kFp16 ? ScalarType::Half : ScalarType::Float;
}

// The host sizes its buffers by the signature, so the network must agree with that.
void check_shapes(const Method& method, const et::Result<et::MethodMeta>& meta) {
  constexpr const char* kOtherwise = "its signature does not describe its network";
  const auto expect = [](const TensorSpec& spec, const et::Result<et::TensorInfo>& info) {
    require(info.ok() && info->scalar_type() == scalar_type(spec.dtype), kOtherwise);
    require(spec.shape == Shape(info->sizes().begin(), info->sizes().end()), kOtherwise);
  };
  require(meta.ok() && meta->num_inputs() == method.inputs.size() &&
              meta->num_outputs() == method.outputs.size(),
          kOtherwise);
  for (size_t index = 0; index < method.inputs.size(); ++index) {
    expect(method.inputs[index], meta->input_tensor_meta(index));
  }
  for (size_t index = 0; index < method.outputs.size(); ++index) {
    expect(method.outputs[index], meta->output_tensor_meta(index));
  }
}

// The backend gives one code for nearly every failure, so this names the usual causes.
constexpr const char* kCoreMlAdvice =
    "Core ML needs iOS 18 or macOS 15, free disk space for a compiled copy of the file, a cache "
    "folder that it can write, and on an iPhone an app in the foreground. Check those, then try "
    "the compute units cpu_only, and run `ane-llama inspect` on the file.";

bool has_backend(bool core_ml) {
#ifdef ANE_LLAMA_STATIC_COREML
  using executorch::backends::coreml::CoreMLBackendDelegate;
  if (core_ml) return CoreMLBackendDelegate::get_registered_delegate() != nullptr;
#endif
  return et::get_backend_class(core_ml ? "CoreMLBackend" : "XnnpackBackend") != nullptr;
}

// Each method has memory of its own, so that the head leaves the body's outputs as they are.
struct LoadedMethod {
  std::vector<int32_t> sizes;  // of the input that is being set
  std::vector<Buffer> buffers;
  std::vector<et::Span<uint8_t>> arenas;
  HeapAllocator allocator, temporary;
  std::unique_ptr<et::HierarchicalAllocator> planned;
  std::unique_ptr<et::MemoryManager> memory;
  std::unique_ptr<et::Method> method;
  Tensors outputs;
};

class ExecuTorchEngine : public Engine {
 public:
  ExecuTorchEngine(std::string path, const Signature& signature, const OpenOptions& options)
      : path_(std::move(path)),
        core_ml_(signature.backend == "coreml"),
        loader_(path_, options),
        program_(
            loaded(et::Program::load(&loader_, et::Program::Verification::InternalConsistency))) {
    // These are read only by Core ML, and their lengths were checked.
    if (!options.compute_units.empty())
      core_ml_options_.set_option("compute_unit", options.compute_units.c_str());
    if (!options.cache_directory.empty())
      core_ml_options_.set_option("cache_dir", options.cache_directory.c_str());
    check(backend_options_.set_options("CoreMLBackend", core_ml_options_.view()), "load");
    // Otherwise each layer has scratch memory of its own, which is never in the CPU's cache.
    constexpr int kOneForEachModel = 1;
    xnnpack_options_.set_option("workspace_sharing_mode", kOneForEachModel);
    check(backend_options_.set_options("XnnpackBackend", xnnpack_options_.view()), "load");
    for (const Method& method : signature.program_methods()) load(method, methods_[method.name]);
    loader_.finish();
  }

  const Tensors& run(const Method& spec, const Tensors& inputs) override {
    const OurCall call;
    LoadedMethod& own = methods_.at(spec.name);
    for (size_t index = 0; index < inputs.size(); ++index) {
      const TensorSpec& input = spec.inputs[index];
      std::copy(input.shape.begin(), input.shape.end(), own.sizes.begin());
      TensorImpl tensor(scalar_type(input.dtype), static_cast<ssize_t>(input.shape.size()),
                        own.sizes.data(), inputs[index]);
      check(own.method->set_input(executorch::aten::Tensor(&tensor), index), "run");
    }
    check(own.method->execute(), "run");
    for (size_t index = 0; index < own.outputs.size(); ++index) {
      own.outputs[index] = own.method->get_output(index).toTensor().mutable_data_ptr();
    }
    return own.outputs;
  }

 private:
  void check(et::Error code, const char* action) const {
    if (code == et::Error::Ok) return;
    loader_.throw_its_failure();
    const char* advice =
        core_ml_ ? kCoreMlAdvice : "Copy it again, or export it again with this release.";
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

  void plan_memory(const et::MethodMeta& meta, LoadedMethod& own) const {
    for (size_t index = 0; index < meta.num_memory_planned_buffers(); ++index) {
      const int64_t bytes = loaded(meta.memory_planned_buffer_size(index));
      require(bytes >= 0, "its network's sizes are out of range");
      char* start = own.buffers.emplace_back(bytes).data();
      own.arenas.emplace_back(reinterpret_cast<uint8_t*>(start), static_cast<size_t>(bytes));
    }
    const et::Span<et::Span<uint8_t>> arenas(own.arenas.data(), own.arenas.size());
    own.planned = std::make_unique<et::HierarchicalAllocator>(arenas);
    own.memory =
        std::make_unique<et::MemoryManager>(&own.allocator, own.planned.get(), &own.temporary);
  }

  void load(const Method& spec, LoadedMethod& own) {
    const et::Result<et::MethodMeta> meta = program_.method_meta(spec.name.c_str());
    check_shapes(spec, meta);
    plan_memory(*meta, own);
    for (const TensorSpec& input : spec.inputs) {
      own.sizes.resize(std::max(own.sizes.size(), input.shape.size()));
    }
    own.outputs.resize(spec.outputs.size());
    own.method = std::make_unique<et::Method>(loaded(program_.load_method(
        spec.name.c_str(), own.memory.get(), nullptr, nullptr, &backend_options_)));
  }

  std::string path_;
  bool core_ml_;
  MappedLoader loader_;
  et::Program program_;
  et::BackendOptions<2> core_ml_options_;
  et::BackendOptions<1> xnnpack_options_;
  et::LoadBackendOptionsMap backend_options_;
  std::map<std::string, LoadedMethod> methods_;
};

}  // namespace

std::unique_ptr<Engine> open_executorch(const std::string& path, const Signature& signature,
                                        const OpenOptions& options) {
  static std::once_flag started;
  std::call_once(started, et::runtime_init);
  const OurCall call;
  const bool core_ml = signature.backend == "coreml";
  if (!has_backend(core_ml)) {
    constexpr const char* kLacksCoreMl =
        " is for Core ML, which this build lacks: it runs only on Apple systems. Export with "
        "`--backend xnnpack`, or use the emulator of `ane-llama run`.";
    constexpr const char* kLacksXnnpack =
        " is for XNNPACK, which this build lacks. Export for Core ML, or link ExecuTorch's XNNPACK "
        "backend.";
    throw Error(ANE_LLAMA_UNSUPPORTED, path + (core_ml ? kLacksCoreMl : kLacksXnnpack));
  }
  return std::make_unique<ExecuTorchEngine>(path, signature, options);
}

}  // namespace ane_llama

void ane_llama_install_executorch_hooks(void) {
  using executorch::runtime::PalImpl;
  executorch::runtime::register_pal(PalImpl::create(nullptr, ane_llama::stop, nullptr, nullptr,
                                                    ane_llama::keep_errors, nullptr, nullptr,
                                                    __FILE__));
}
