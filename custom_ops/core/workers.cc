#include "core/workers.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace embedvar {
namespace {

// Shared with the pool, whose threads may arrive after the caller has left.
class Job {
 public:
  Job(size_t tasks, const std::function<void(size_t)>* task) : tasks_(tasks), task_(task) {}

  void Work() {
    size_t ran = 0;
    for (size_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_; ++ran) {
      try {
        (*task_)(i);
      } catch (...) {
        std::lock_guard lock(mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
    }
    if (ran > 0 && done_.fetch_add(ran) + ran == tasks_) {
      std::lock_guard lock(mutex_);
      finished_.notify_one();
    }
  }

  void Wait() {
    // The last task usually ends sooner than a sleeping thread could be woken.
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (done_ < tasks_ && std::chrono::steady_clock::now() < patience) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done_ == tasks_; });
    if (failure_) std::rethrow_exception(std::exception_ptr(std::move(failure_)));
  }

 private:
  const size_t tasks_;
  const std::function<void(size_t)>* const task_;
  std::atomic<size_t> next_ = 0, done_ = 0;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::exception_ptr failure_;
};

}  // namespace

void Workers::Spread(size_t tasks, const std::function<void(size_t)>& task) const {
  std::shared_ptr<Job> job;
  try {
    job = std::make_shared<Job>(tasks, &task);
    for (size_t i = 1; i < std::min(threads_, tasks); ++i) pool_->Schedule([job] { job->Work(); });
  } catch (const std::bad_alloc&) {
    // A step that has begun to change rows must finish, with fewer threads if need be.
    if (!job) return Workers().ForEach(tasks, task);
  }
  job->Work();
  job->Wait();
}

}  // namespace embedvar
