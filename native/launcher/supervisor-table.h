#pragma once
#include "common.h"

#define MAX_SUPERVISORS 1024

typedef struct {
  pid_t pid;
  bool has_exited;
  long cpu_microseconds, peak_kilobytes;
} Supervisor;

extern Supervisor supervisors[MAX_SUPERVISORS];
extern int supervisor_count;

Supervisor *find_supervisor(pid_t pid);
