#pragma once
#include "common.h"

__attribute__((format(printf, 3, 4))) bool append_path(char *path, size_t capacity, const char *format, ...);
