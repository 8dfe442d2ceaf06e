#pragma once
#include "common.h"

long walk_process_tree(pid_t root_pid, long max_tasks, int signal);
ssize_t read_process_memory(pid_t pid, uint64_t address, void *buffer, size_t size_bytes);
bool write_process_memory(pid_t pid, uint64_t address, const void *data, size_t size_bytes);
