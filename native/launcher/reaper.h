#pragma once
#include "common.h"

_Noreturn void run_reaper(void);
