#pragma once
#include "common.h"
#include "messages.h"

typedef struct {
  const char *cwd;
  char **argv;
  Message limits;
} Command;

int remap_fds(int *fds, int fd_count);
const char *find_failed_check(Message *message);
void start_session(void);
Command receive_command(int channel, int null_fd);
void prepare_command(Command *command, int channel, long (*map_process_limit)(long));
_Noreturn void exec_command(const Command *command);
long get_cpu_microseconds(const struct rusage *usage);
long get_peak_kilobytes(const struct rusage *usage);
void report_exit(int channel, int status, bool has_background_processes);
