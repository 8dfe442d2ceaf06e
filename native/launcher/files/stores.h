/* The calls in a store, where the daemon copies an entry of a host's cache when the job first uses it. */
#pragma once
#include "resolver.h"

/* Call with a resolved target that exists, is absent or lacks a parent. Returns true if it must be resolved again. */
bool import_target(const Target *target);

/* Call before listing a directory, or with `is_recursive`, before renaming one. */
void import_children(const Target *directory, bool is_recursive);
