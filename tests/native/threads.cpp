// The CUDA kernels' indexing and barriers, run on CPU threads. Fresh memory holds NaN, as a GPU's may.
#include <atomic>
#include <thread>
#include <vector>

#include "blocks.h"
#include "call.h"

namespace jaxdrift {
namespace {

// An odd number of threads, fewer blocks than games, and a chip that holds lines but not planes.
constexpr int kThreads = 3, kBlocks = 2, kSharedBytes = 8192;

struct Barrier {
  std::atomic<int64_t>* arrivals;

  void operator()() const {
    const int64_t everyone = (arrivals->fetch_add(1) / kThreads + 1) * kThreads;
    while (arrivals->load() < everyone) std::this_thread::yield();
  }
};

ffi::Error on_threads(ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings) {
  return Call{arguments, results, settings}.dispatch([](auto tag, auto batch) {
    using Loop = typename decltype(tag)::type;
    using T = std::remove_pointer_t<decltype(batch.snapshots)>;
    const Launch launch = plan_launch<Loop>(batch, kBlocks, kSharedBytes);
    std::vector<T> global(launch.blocks * launch.global_size_per_block(), NAN);
    for (int block = 0; block < launch.blocks; ++block) {
      std::vector<T> shared(launch.shared_size(), NAN);
      std::atomic<int64_t> arrivals{0};
      double board[kThreads];
      std::vector<std::thread> threads;
      for (int index = 0; index < kThreads; ++index) {
        threads.emplace_back([&, index] {
          run_block<Loop>(Block<Barrier>{index, kThreads, board, {&arrivals}}, block, launch, batch, shared.data(),
                          global.data());
        });
      }
      for (std::thread& thread : threads) thread.join();
    }
    return ffi::Error::Success();
  });
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_threads, );
