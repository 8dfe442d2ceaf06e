#pragma once
#include "common.h"

_Noreturn void run_init(pid_t reaper_pid);
