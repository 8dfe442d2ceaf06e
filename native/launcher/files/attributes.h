/* The calls that change a file's mode, owner, times, size or extended attributes. */
#pragma once
#include "access.h"

typedef enum { SET_MODE, SET_OWNER, SET_TIMES, SET_SIZE, SET_XATTR, REMOVE_XATTR } AttributeChange;

/* A flag for the calls that take a descriptor and no path. */
#define AT_DESCRIPTOR (1 << 30)

/* `values` are the call's arguments that follow the path. */
long emulate_attribute_change(const Notification *call, AttributeChange change, int directory_fd, uint64_t address,
                              int flags, const unsigned long long *values);
