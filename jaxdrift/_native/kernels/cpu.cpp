// Running a batch on XLA's thread pool: a loop to a thread if there are enough, and otherwise each loop in tiles.
#include <atomic>
#include <cstdlib>
#include <memory>

#include "../call.h"
#include "../interleaved.h"
#include "../interrupts.h"
#include "../march.h"
#include "../tiles.h"

namespace jaxdrift {
namespace {

// Below this many cell updates, waking another thread takes longer than the work.
constexpr double kWorthAThread = 1 << 18, kWorthATile = 1 << 20;
// Tiles meet at every snapshot, which must be this many steps apart.
constexpr int kStepsBetweenSnapshots = 8;
// Fewer cell updates than this are over before Ctrl-C is missed.
constexpr double kWorthAWatch = 1 << 27;

using Watch = std::shared_ptr<const InterruptWatch>;

ffi::Error outcome(const Leader& leader) {
  return leader.must_stop() ? ffi::Error(ffi::ErrorCode::kCancelled, "interrupted") : ffi::Error::Success();
}

template <class T>
struct Scratch {
  size_t bytes;
  std::unique_ptr<T, void (*)(void*)> memory;

  explicit Scratch(size_t numbers)
      : bytes((numbers * sizeof(T) + 63) / 64 * 64),
        memory(static_cast<T*>(std::aligned_alloc(64, bytes)), std::free) {}
};

// Threads claim one loop at a time, or one level of as many games as are interleaved.
template <class T, Mode kMode>
class LoopsOnThreads {
 public:
  LoopsOnThreads(const Chain<T>& chain, const Batch<T>& batch, int64_t threads, Watch watch)
      : chain_(chain), batch_(batch), watch_(watch), size_(batch, batch.shape, chain.footprint, kMode) {
    if (kMode == Mode::kValue && Interleaved<T>::suits(steps_, batch) && games() >= threads * kLanes<T>) {
      width_ = kLanes<T>;
    }
  }

  ffi::Error work() {
    const Scratch<T> scratch(
        greater(size_.working + size_.tape, width_ > 1 ? Interleaved<T>::scratch_size(batch_) : 0));
    T* memory = scratch.memory.get();
    if (!memory) return out_of_memory(scratch.bytes);
    const Leader leader{{}, watch_.get()};
    for (int64_t claim = claimed_++; claim / batch_.levels * width_ < games() && !leader.must_stop();
         claim = claimed_++) {
      // The finest level comes last in a game, and takes longest, so it begins first.
      const int64_t game = claim / batch_.levels * width_, level = batch_.levels - 1 - claim % batch_.levels;
      const int64_t first = game * batch_.levels + level, count = smaller(width_, games() - game);
      if (count == kLanes<T> && Interleaved<T>(steps_, batch_, first).run(memory)) continue;
      for (int64_t k = 0; k < count; ++k) {
        const Loop<T> loop(batch_, first + k * batch_.levels, steps_.footprint());
        Tile<CompiledSteps<T>, T, kMode, OneThread> tile({}, steps_, loop, batch_.shape, memory,
                                                         memory + size_.working);
        march<kMode>(leader, loop, tile);
      }
    }
    return outcome(leader);
  }

 private:
  int64_t games() const { return batch_.loops / batch_.levels; }

  const Chain<T> chain_;
  const CompiledSteps<T> steps_{chain_};
  const Batch<T> batch_;
  const Watch watch_;
  const ScratchSize size_;
  int64_t width_ = 1;
  std::atomic<int64_t> claimed_{0};
};

template <class T, Mode kMode>
ffi::Error in_tiles(ffi::ThreadPool& pool, CompiledSteps<T> steps, const Tiling<T>& tiling, const Leader& leader) {
  const Scratch<T> scratch(tiling.scratch_size());
  if (!scratch.memory) return out_of_memory(scratch.bytes);
  // A helper may begin after all is done, and then only reads that it is dismissed.
  const auto helpers = std::make_shared<Helpers>(tiling.threads);
  for (int number = 1; number < tiling.threads; ++number) pool.Schedule([=] { helpers->help(number); });
  for (int64_t number = 0; number < tiling.batch.loops; ++number) {
    const Loop<T> loop(tiling.batch, number, tiling.footprint);
    Tiles<T, kMode> tiles(*helpers, tiling, steps, loop, scratch.memory.get());
    march<kMode>(leader, loop, tiles);
  }
  helpers->dismiss();
  return outcome(leader);
}

ffi::Future finished(ffi::Error outcome) {
  ffi::CountDownPromise done(1);
  ffi::Future future(done);
  done.CountDown(outcome);
  return future;
}

// It returns a future and never waits for a task to begin, since it may itself be running on the pool.
template <class T, Mode kMode>
ffi::Future run(ffi::ThreadPool& pool, const Chain<T>& chain, const Batch<T>& batch) {
  const int64_t threads = greater<int64_t>(1, pool.num_threads()), games = batch.loops / batch.levels;
  const double most_steps = double(batch.stage_length) * batch.stage_length;
  const double updates = most_steps * batch.shape.row * batch.shape.column;
  const Watch watch = batch.loops * updates > kWorthAWatch ? std::make_shared<InterruptWatch>() : nullptr;
  Tiling<T> tiling{batch, chain.footprint, kMode, int(clamp<double>(updates / kWorthATile, 1, threads))};
  tiling.threads = tiling.count(tiling.longest());
  if (tiling.threads > games && most_steps >= kStepsBetweenSnapshots * batch.slots) {
    return finished(in_tiles<T, kMode>(pool, {chain}, tiling, {{}, watch.get()}));
  }

  const int64_t workers =
      int64_t(clamp<double>(batch.loops * updates / kWorthAThread, 1, smaller(batch.loops, threads)));
  const auto loops = std::make_shared<LoopsOnThreads<T, kMode>>(chain, batch, workers, watch);
  ffi::CountDownPromise done(workers);
  ffi::Future future(done);
  for (int64_t worker = 1; worker < workers; ++worker) pool.Schedule([=]() mutable { done.CountDown(loops->work()); });
  done.CountDown(loops->work());
  return future;
}

template <class T>
ffi::Future in_precision(ffi::ThreadPool& pool, const Call& call) {
  const std::optional<Chain<T>> chain = Chain<T>::read(call.rule());
  if (!chain) return finished(out_of_date());
  const Batch<T> batch = call.batch<T>(chain->footprint.dimension);
  if (!chain->fits(batch.shape, batch.fields)) return finished(out_of_date());
  if (batch.loops == 0) return finished(ffi::Error::Success());
  return with_mode(call.mode(), [&](auto mode) { return run<T, mode>(pool, *chain, batch); });
}

ffi::Future on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings) {
  const Call call(arguments, results, settings);
  return call.is_double() ? in_precision<double>(pool, call) : in_precision<float>(pool, call);
}

}  // namespace
}  // namespace jaxdrift

JAXDRIFT_EXPORT(jaxdrift::on_cpu, .Ctx<xla::ffi::ThreadPool>());

JAXDRIFT_PUBLIC void jaxdrift_stop_on_interrupt(bool is_wanted) { jaxdrift::InterruptWatch::is_wanted = is_wanted; }

// The names of the fields of a rule or a stage in order, or null if this library lacks it.
JAXDRIFT_PUBLIC const char* jaxdrift_fields(const char* name) {
  using namespace jaxdrift;
  const auto* rule = find_named(compiled_rules<double>(), name);
  const auto* stage = find_named(compiled_stages<double>(), name);
  return rule ? rule->field_names.c_str() : stage ? stage->field_names.c_str() : nullptr;
}
