/* Init's table of supervisors. */
#include "supervisor-table.h"
#include "common.h"

Supervisor supervisors[MAX_SUPERVISORS];
int supervisor_count;

Supervisor *find_supervisor(pid_t pid) {
  for (int i = 0; i < supervisor_count; i++)
    if (supervisors[i].pid == pid && !supervisors[i].has_exited) return &supervisors[i];
  return NULL;
}
