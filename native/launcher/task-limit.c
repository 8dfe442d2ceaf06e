/* Enforces the task limit of a sandbox that has no user namespace. */
#include "task-limit.h"
#include "common.h"
#include "process.h"
#include <stdatomic.h>
#include <sys/mman.h>

/* Upper bound on the sandbox's task count, in memory shared by all supervisors and by no job. */
static atomic_long *task_count_bound;
/* Points to the command's task limit, which is set when the command arrives. */
static const long *task_limit;

void set_task_limit(const long *max_tasks) { task_limit = max_tasks; }

/* Returns false at the task limit. RLIMIT_NPROC would count the user's other processes and does not apply to root. */
bool try_reserve_task(void) {
  if (!task_count_bound) return false;
  long previous_bound = atomic_load(task_count_bound), max_tasks = *task_limit;
  if (previous_bound + 1 >= max_tasks) {
    long task_count = walk_process_tree(getppid(), max_tasks, 0);
    /* Leaves the bound unchanged if another supervisor reserved a task during the walk. */
    atomic_compare_exchange_strong(task_count_bound, &previous_bound, task_count);
    if (task_count >= max_tasks) return false;
  }
  atomic_fetch_add(task_count_bound, 1);
  return true;
}

void create_task_counter(void) {
  task_count_bound = mmap(NULL, sizeof *task_count_bound, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (task_count_bound == MAP_FAILED) exit_with_errno("mmap of the task counter");
  /* Forces a count at the first reservation. */
  atomic_store(task_count_bound, INT32_MAX);
}

/* For a child that becomes traceable before its execve(). */
void unmap_task_counter(void) {
  if (task_count_bound) munmap(task_count_bound, sizeof *task_count_bound);
}
