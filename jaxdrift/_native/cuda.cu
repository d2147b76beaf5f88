// Running a batch on an NVIDIA GPU in one launch, a game to a thread block.
#include <cuda_runtime.h>

#include "blocks.h"
#include "call.h"

namespace jaxdrift {
namespace {

constexpr int kMostThreads = 256, kWarp = 32, kCellsPerThread = 4;

struct SyncThreads {
  PORTABLE void operator()() const {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }
};

template <class Loop, class T>
__global__ void __launch_bounds__(kMostThreads) play(Launch launch, Batch<T> batch, T* global) {
  __shared__ double board[kMostThreads];
  extern __shared__ double shared[];
  const Block<SyncThreads> team{int(threadIdx.x), int(blockDim.x), board, {}};
  run_block<Loop>(team, int(blockIdx.x), launch, batch, reinterpret_cast<T*>(shared), global);
}

ffi::Error failure(cudaError_t code) {
  return ffi::Error::Internal(std::string("jaxdrift's CUDA kernel: ") + cudaGetErrorString(code));
}

ffi::Error on_gpu(cudaStream_t stream, ffi::ScratchAllocator allocator, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results, Settings settings) {
  int device = 0, processors = 0, shared_bytes = 0;
  if (cudaError_t code = cudaGetDevice(&device)) return failure(code);
  if (cudaError_t code = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device))
    return failure(code);
  if (cudaError_t code = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device))
    return failure(code);
  shared_bytes -= kMostThreads * int(sizeof(double));

  return Call{arguments, results, settings}.dispatch([&](auto tag, auto batch) {
    using Loop = typename decltype(tag)::type;
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    const auto kernel = play<Loop, T>;
    const int warps = batch.shape.row * batch.shape.column / (kWarp * kCellsPerThread);
    const int threads = clamp(kWarp * warps, kWarp, kMostThreads);
    const size_t dynamic = plan_launch<Loop>(batch, 1, shared_bytes).shared_size() * sizeof(T);
    int resident = 0;
    if (cudaError_t code = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes))
      return failure(code);
    if (cudaError_t code = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, dynamic))
      return failure(code);

    const Launch launch = plan_launch<Loop>(batch, int64_t(processors) * std::max(resident, 1), shared_bytes);
    const size_t bytes = launch.blocks * launch.global_size_per_block() * sizeof(T);
    const std::optional<void*> global = allocator.Allocate(bytes + sizeof(T), sizeof(T));
    if (!global) return out_of_memory(bytes);
    kernel<<<launch.blocks, threads, dynamic, stream>>>(launch, batch, static_cast<T*>(*global));
    const cudaError_t code = cudaGetLastError();
    return code ? failure(code) : ffi::Error::Success();
  });
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_gpu, .Ctx<xla::ffi::PlatformStream<cudaStream_t>>().Ctx<xla::ffi::ScratchAllocator>());
