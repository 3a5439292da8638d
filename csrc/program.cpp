// The C interface, which shared/ops/native/library.py calls. A program is a list of kernel calls,
// recorded once and run for every step. A function that can fail returns null or an error message.
#include <map>
#include <string>

#include "kernel.h"
#include "survey.h"
#include "thread_pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define BATON_EXPORT extern "C" __attribute__((visibility("default")))

namespace baton {
namespace {

using Program = std::vector<Call>;

std::map<std::string, Binder>& binders() {
  static std::map<std::string, Binder> by_name;
  return by_name;
}

// Runs `work`. Returns null on success, or else the message of the exception that it threw.
template <class Work>
const char* error_of(Work work) {
  thread_local std::string message;
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

void run(const Program& program, ThreadPool& pool, Step& step) {
  PoolScope scope(pool);
  RowQueue queue(step);
  for (const Call& call : program) call(step, queue);
  queue.finish();
}

// Begins a survey on the calling thread. Without a log, it ends one.
void survey(Step&, int threads, Tensor log) {
  current_survey = log ? std::optional(Survey{threads, log}) : std::nullopt;
}
BATON_KERNEL(survey);

// It leaves the queue alone, so work on rows counts with the kernel that needs its results.
void survey_mark(RowQueue&, Step&, int label) {
  if (current_survey) current_survey->mark(label);
}
BATON_KERNEL(survey_mark);

// Like any kernel of the usual form, it has the queue finished first.
void finish_rows(Step&) {}
BATON_KERNEL(finish_rows);

}  // namespace

void register_binder(const char* name, Binder binder) { binders()[name] = std::move(binder); }

BATON_EXPORT Program* baton_program_new() { return new Program; }

BATON_EXPORT void baton_program_free(Program* program) { delete program; }

BATON_EXPORT const char* baton_program_add(Program* program, const char* kernel,
                                           const Argument* arguments, size_t count) {
  return error_of([&] { program->push_back(binders().at(kernel)({arguments, count})); });
}

BATON_EXPORT const char* baton_program_run(ThreadPool* pool, const Program* program, Step* step) {
  return error_of([&] { run(*program, *pool, *step); });
}

// Runs one kernel without recording it.
BATON_EXPORT const char* baton_call(ThreadPool* pool, const char* kernel, const Argument* arguments,
                                    size_t count, Step* step) {
  return error_of([&] { run({binders().at(kernel)({arguments, count})}, *pool, *step); });
}

BATON_EXPORT ThreadPool* baton_pool_new() { return new ThreadPool; }

BATON_EXPORT void baton_pool_free(ThreadPool* pool) { delete pool; }

BATON_EXPORT const char* baton_pool_resize(ThreadPool* pool, int threads,
                                           const std::atomic<int32_t>* claims, size_t count,
                                           size_t index) {
  return error_of([&] { pool->resize(threads, {{claims, count}, index}); });
}

// Whether this processor runs an instruction set. Call it in the portable build, because the others
// may not even load.
BATON_EXPORT bool baton_cpu_runs([[maybe_unused]] const char* instruction_set) {
#if defined(__x86_64__)
  std::string name = instruction_set;
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // and so F16C
  bool vnni = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  if (name == "avx2") return avx2;
  if (name == "avxvnni") {  // Older compilers do not know it by name.
    unsigned features, other;
    return avx2 && __get_cpuid_count(7, 1, &features, &other, &other, &other) && features & 1 << 4;
  }
  if (name == "avx512vnni") return vnni;
  if (name == "avx512") return vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kDotProd = 1 << 20, kI8mm = 1 << 13;  // Old headers lack their names.
  std::string name = instruction_set;
  bool dotprod = getauxval(AT_HWCAP) & kDotProd;
  if (name == "dotprod") return dotprod;
  if (name == "i8mm") return dotprod && (getauxval(AT_HWCAP2) & kI8mm);
#endif
  return false;
}

}  // namespace baton
