// Runs kernels for another process, which needs no Python or torch on the emulated side. arm.py
// sends an image of a call's memory to its input, and reads it back from its output.
//
// With arguments, it only prints those of them that are instruction sets of this processor.
#include <cstdio>
#include <cstdlib>

#include "kernel.h"
#include "thread_pool.h"

using namespace baton;

extern "C" const char* baton_call(ThreadPool*, const char*, const Argument*, size_t, Step*);
extern "C" bool baton_cpu_runs(const char*);

// The places of the image's pointers follow it, and then the image. That begins with a Step and
// the Arguments, and its pointers are offsets.
struct Header {
  char kernel[32];
  uint64_t threads, arguments, pointers, bytes;
};

void read_all(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

int main(int count, char** words) {
  for (int i = 1; i < count; ++i)
    if (baton_cpu_runs(words[i])) std::puts(words[i]);
  ThreadPool pool;
  Scratch<char> memory;
  for (Header header; count == 1;) {
    read_all(&header, sizeof header);
    std::vector<uint64_t> places(header.pointers);
    char* image = memory.reserve(header.bytes);
    read_all(places.data(), places.size() * sizeof places[0]);
    read_all(image, header.bytes);
    for (uint64_t place : places) store(image + place, image + load<uint64_t>(image + place));
    if (pool.allowed() != int(header.threads)) pool.resize(header.threads, {});
    auto* step = reinterpret_cast<Step*>(image);
    auto* arguments = reinterpret_cast<Argument*>(step + 1);
    if (auto* error = baton_call(&pool, header.kernel, arguments, header.arguments, step)) {
      std::fprintf(stderr, "%s: %s\n", header.kernel, error);
      return 1;
    }
    std::fwrite(image, 1, header.bytes, stdout);
    std::fflush(stdout);
  }
}
