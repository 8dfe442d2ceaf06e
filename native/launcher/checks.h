#pragma once
#include "common.h"

bool passes_check(const char *check_name, const char *path, long value);
