#pragma once
#include "common.h"

int run_platform_role(const char *role);
