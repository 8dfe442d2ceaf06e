#pragma once
#include "common.h"

void set_task_limit(const long *max_tasks);
bool try_reserve_task(void);
void create_task_counter(void);
void unmap_task_counter(void);
