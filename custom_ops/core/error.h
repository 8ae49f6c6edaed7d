#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

namespace embedvar {

enum class Fault { kBadInput, kWrongState, kDamaged, kExhausted, kInterrupted };

// The core reports failures with this and std::bad_alloc. Kernels turn both into a status.
class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void Fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(fault, message.str());
}

// Runs `work`, and puts the table's name on whatever it throws.
template <class Work>
auto About(const std::string& table, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    Fail(error.fault(), "Table '", table, "': ", error.what());
  } catch (const std::bad_alloc&) {
    Fail(Fault::kExhausted, "Table '", table, "': out of memory. Free some memory, remove keys or ",
         "use a smaller batch, and try again.");
  }
}

}  // namespace embedvar
