// A short busy wait.
#pragma once

#include <chrono>

namespace baton {

// Spins until done() is true. Returns false if `limit` passes first.
template <class Done>
bool spin_until(std::chrono::microseconds limit, Done done) {
  auto deadline = std::chrono::steady_clock::now() + limit;
  while (std::chrono::steady_clock::now() < deadline) {
    for (int i = 0; i < 16; ++i) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // On most cores `yield` does not wait at all.
#endif
    }
  }
  return false;
}

}  // namespace baton
