#pragma once
#include "common.h"

void close_fds_from(int fd);
int open_resolved_fd(int directory_fd, const char *path, uint64_t flags, uint64_t mode, uint64_t resolve);
