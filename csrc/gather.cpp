// Tensor parallelism within a host. shared/ops/collectives.py says what each kernel does.
#include <numeric>

#include "mailbox.h"

namespace baton {
namespace {

void gather_columns(Step& step, RankGroup group, Tensor x, Tensor out) {
  Mailbox mailbox(group);
  for (int64_t member = 0; member < group.size(); ++member) {
    Shard columns(out.width, member, group.size());
    for (int64_t row = 0; row < step.rows; ++row) {
      mailbox.send(member, x.at(row), x.width);
      mailbox.receive(member, out.at(row) + columns.first, columns.count);
    }
  }
  mailbox.deliver();
}
BATON_KERNEL(gather_columns);

// A replica's ranks are consecutive, from `first_rank`.
void shard_rows(Step& step, int64_t first_rank, int64_t rank, Tensor x, Tensor out) {
  int64_t first = std::reduce(step.rank_rows + first_rank, step.rank_rows + rank);
  step.rows = step.rank_rows[rank];
  for (int64_t row = 0; row < step.rows; ++row)
    std::copy_n(x.at(first + row), x.width, out.at(row));
}
BATON_KERNEL(shard_rows);

void gather_rows(Step& step, RankGroup group, int64_t first_rank, Tensor x, Tensor out) {
  Mailbox mailbox(group);
  int32_t rows = 0;
  for (int64_t member = 0; member < group.size(); ++member) {
    for (int64_t row = 0; row < step.rows; ++row) mailbox.send(member, x.at(row), x.width);
    for (int64_t i = 0; i < step.rank_rows[first_rank + member]; ++i)
      mailbox.receive(member, out.at(rows++), x.width);
  }
  mailbox.deliver();
  step.rows = rows;
}
BATON_KERNEL(gather_rows);

}  // namespace
}  // namespace baton
