#pragma once
#include "../common.h"

void generate_tag_secrets(void);
const char *get_process_tag(pid_t supervisor_pid);
bool has_process_tag(pid_t pid, pid_t supervisor_pid);
int count_user_processes(void);
bool visit_command_processes(pid_t supervisor_pid, void (*visit_process)(pid_t));
bool kill_command_processes(pid_t supervisor_pid);
