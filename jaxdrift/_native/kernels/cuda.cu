// Running a batch on an NVIDIA GPU in one launch, a loop to a thread block.
#include <cuda_runtime.h>

#include "on_blocks.h"

namespace jaxdrift {
namespace {

constexpr int kMostThreads = 256;

struct SyncThreads {
  PORTABLE void operator()() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
};

template <class Rule, Mode kMode, bool kOnChip, class T>
__global__ void __launch_bounds__(kMostThreads, 1) play(Launch launch, Batch<T> batch, T* global) {
  __shared__ double partial_sums[kMostThreads];
  extern __shared__ double shared[];
  const ThreadBlock<SyncThreads> team{int(threadIdx.x), int(blockDim.x), partial_sums, {}};
  run_block<Rule, kMode, kOnChip>(team, int(blockIdx.x), launch, batch, reinterpret_cast<T*>(shared), global);
}

ffi::Error failure(cudaError_t code) {
  return ffi::Error::Internal(std::string("jaxdrift's CUDA kernel: ") + cudaGetErrorString(code));
}

template <class T>
using Kernel = void (*)(Launch, Batch<T>, T*);

template <class T>
ffi::Error launch_on(cudaStream_t stream, ffi::ScratchAllocator& allocator, Kernel<T> on_chip, Kernel<T> off_chip,
                     const Settings& settings, const Batch<T>& batch, Footprint footprint) {
  int device = 0, processors = 0, shared_bytes = 0, resident = 0;
  if (cudaError_t code = cudaGetDevice(&device)) return failure(code);
  if (cudaError_t code = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device))
    return failure(code);
  if (cudaError_t code = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
    return failure(code);
  shared_bytes -= kMostThreads * int(sizeof(double));

  const Launch one = plan_launch(settings, batch, footprint, 1, shared_bytes);
  const Kernel<T> kernel = one.on_chip ? on_chip : off_chip;
  const int threads = settings.threads;
  const size_t dynamic = one.shared_size() * sizeof(T);
  if (cudaError_t code = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
    return failure(code);
  if (cudaError_t code = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, dynamic))
    return failure(code);

  const Launch launch =
      plan_launch(settings, batch, footprint, int64_t(processors) * std::max(resident, 1), shared_bytes);
  const size_t bytes = launch.blocks * launch.global_size_per_block() * sizeof(T);
  const std::optional<void*> global = allocator.Allocate(bytes + sizeof(T), sizeof(T));
  if (!global) return out_of_memory(bytes);
  kernel<<<launch.blocks, threads, dynamic, stream>>>(launch, batch, static_cast<T*>(*global));
  const cudaError_t code = cudaGetLastError();
  return code ? failure(code) : ffi::Error::Success();
}

ffi::Error on_gpu(cudaStream_t stream, ffi::ScratchAllocator allocator, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results, Settings settings) {
  return dispatch({arguments, results, settings}, [&](auto rule, auto mode, const auto& batch) {
    using Rule = decltype(rule);
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    constexpr Mode kMode = decltype(mode)::value;
    return launch_on<T>(stream, allocator, play<Rule, kMode, true, T>, play<Rule, kMode, false, T>, settings, batch,
                        Step<Rule, T>::footprint());
  });
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_gpu, .Ctx<xla::ffi::PlatformStream<cudaStream_t>>().Ctx<xla::ffi::ScratchAllocator>());
