// The arguments of a kernel, and the registry in which Python finds kernels by name.
// shared/ops/native/library.py mirrors the structs.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "row_work.h"
#include "simd.h"

namespace baton {

enum class Type : int32_t { kFloat32, kBf16, kInt8, kUint8, kInt32, kFloat64, kFp16 };

// A view of [rows, parts, width], contiguous in its last dimension. A row's parts are its heads, or
// its chosen experts. An optional tensor that is absent has null data.
struct Tensor {
  void* data;
  int64_t rows, parts, width;
  int64_t row_stride, part_stride;
  Type type;

  explicit operator bool() const { return data != nullptr; }

  int64_t offset(int64_t row, int64_t part) const { return row * row_stride + part * part_stride; }

  template <class T = float>
  T* at(int64_t row, int64_t part = 0) const {
    return static_cast<T*>(data) + offset(row, part);
  }
};

// One argument from Python: a tensor or a number.
struct Argument {
  Tensor tensor;
  double number;
};

// The flat, ragged batch that a program runs on. A program's tensors have room for the largest
// batch, and kernels work on the first `rows` rows.
struct Step {
  int32_t rows, sequences, outputs, block_size, exchange;
  const int32_t* tokens;            // [rows]
  const int32_t* positions;         // [rows]
  const int32_t* slots;             // [rows], where each row's keys go in the cache
  const int32_t* row_starts;        // [sequences + 1]
  const int32_t* block_starts;      // [sequences], into `blocks`
  const int32_t* blocks;            // the block tables, end to end
  const int32_t* output_rows;       // [outputs]
  const int32_t* rank_rows;         // [ranks]: the rows that each rank takes to the experts
  const int32_t* rank_output_rows;  // the same, counting only output rows
  const int32_t* state_segments;    // [segments, 3], for recurrent layers
  const int32_t* segment_starts;    // [sequences + 1]
  // The same as `slots`, `block_starts` and `blocks`, for windowed layers. A table has only the
  // blocks that the step can reach, so its start may be negative.
  const int32_t *window_slots, *window_starts, *window_blocks;

  // The step as windowed layers see it.
  Step windowed() const {
    Step step = *this;
    step.slots = window_slots, step.block_starts = window_starts, step.blocks = window_blocks;
    return step;
  }

  int64_t sequence_of(int64_t row) const {
    return std::upper_bound(row_starts, row_starts + sequences, row) - row_starts - 1;
  }

  int64_t slot(int64_t sequence, int32_t position) const {
    int64_t block = blocks[block_starts[sequence] + position / block_size];
    return block * block_size + position % block_size;
  }
};

using Arguments = std::span<const Argument>;
using Call = std::function<void(Step&, RowQueue&)>;
using Binder = std::function<Call(Arguments)>;

void register_binder(const char* name, Binder binder);

// Removes the first of `arguments` and converts it to a kernel's parameter type.
template <class T>
T unpack(Arguments& arguments) {
  if (arguments.empty()) throw std::invalid_argument("too few arguments");
  const Argument& argument = std::exchange(arguments, arguments.subspan(1)).front();
  if constexpr (std::is_same_v<T, Tensor>) {
    return argument.tensor;
  } else {
    return static_cast<T>(argument.number);
  }
}

template <class... Parameters>
std::tuple<Parameters...> unpack_all(Arguments arguments) {
  std::tuple<Parameters...> values{unpack<Parameters>(arguments)...};  // Braces go left to right.
  if (!arguments.empty()) throw std::invalid_argument("too many arguments");
  return values;
}

// A kernel has one of three forms. The usual one runs when all earlier kernels have finished.
template <class... Parameters>
Call bind_kernel(void (*kernel)(Step&, Parameters...), Arguments arguments) {
  return [kernel, values = unpack_all<Parameters...>(arguments)](Step& step, RowQueue& earlier) {
    earlier.finish();
    std::apply([&](const Parameters&... value) { kernel(step, value...); }, values);
  };
}

// One that returns RowWork (row_work.h) is called only once, when it is bound.
template <class... Parameters>
Call bind_kernel(RowWork (*kernel)(Parameters...), Arguments arguments) {
  return [work = std::apply(kernel, unpack_all<Parameters...>(arguments))](Step&, RowQueue& queue) {
    queue.add(work);
  };
}

// One that takes the queue must finish it before it reads a result, writes to a tensor or changes
// the step.
template <class... Parameters>
Call bind_kernel(void (*kernel)(RowQueue&, Step&, Parameters...), Arguments arguments) {
  return [kernel, values = unpack_all<Parameters...>(arguments)](Step& step, RowQueue& earlier) {
    std::apply([&](const Parameters&... value) { kernel(earlier, step, value...); }, values);
  };
}

bool register_kernel(const char* name, auto* kernel) {
  register_binder(name, [kernel](Arguments arguments) { return bind_kernel(kernel, arguments); });
  return true;
}

#define BATON_KERNEL(name) const bool name##_registered = register_kernel(#name, name)

// A scratch buffer, aligned to a cache line. It only grows, so that a steady state allocates
// nothing.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    size_t lines = ceil_div(count * sizeof(T), kCacheLine);
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace baton
