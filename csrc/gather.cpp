// Tensor parallelism within a host. shared/ops/movement.py says what each kernel does.
#include <numeric>

#include "mail.h"

namespace baton {
namespace {

void gather_columns(Step& step, Team team, Tensor x, Tensor out) {
  Mail mail(team);
  for (int64_t member = 0; member < team.size(); ++member) {
    Share columns(out.width, member, team.size());
    for (int64_t row = 0; row < step.rows; ++row) {
      mail.send(member, x.at(row), x.width);
      mail.receive(member, out.at(row) + columns.first, columns.count);
    }
  }
  mail.deliver();
}
BATON_KERNEL(gather_columns);

// A replica's ranks are consecutive, from `first_rank`.
void own_rows(Step& step, int64_t first_rank, int64_t rank, Tensor x, Tensor out) {
  int64_t first = std::reduce(step.shares + first_rank, step.shares + rank);
  step.rows = step.shares[rank];
  for (int64_t row = 0; row < step.rows; ++row)
    std::copy_n(x.at(first + row), x.width, out.at(row));
}
BATON_KERNEL(own_rows);

void gather_rows(Step& step, Team team, int64_t first_rank, Tensor x, Tensor out) {
  Mail mail(team);
  int32_t rows = 0;
  for (int64_t member = 0; member < team.size(); ++member) {
    for (int64_t row = 0; row < step.rows; ++row) mail.send(member, x.at(row), x.width);
    for (int64_t i = 0; i < step.shares[first_rank + member]; ++i)
      mail.receive(member, out.at(rows++), x.width);
  }
  mail.deliver();
  step.rows = rows;
}
BATON_KERNEL(gather_rows);

}  // namespace
}  // namespace baton
