#pragma once
#include "common.h"
#include "messages.h"

int run_mount_steps(Message *message);
