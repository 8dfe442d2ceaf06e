/* The calls that add, remove or move directory entries. */
#pragma once
#include "access.h"

/* mkdir() passes S_IFDIR in `mode`. symlink() passes S_IFLNK, and the address of the link's text as `argument`. */
long emulate_create(const Notification *call, int directory_fd, uint64_t address, mode_t mode, uint64_t argument);
long emulate_remove(const Notification *call, int directory_fd, uint64_t address, int flags);

/* Each `arguments` is a directory descriptor and a path address for the source, then the same for the destination. */
long emulate_rename(const Notification *call, const uint64_t arguments[4], unsigned flags);
long emulate_link(const Notification *call, const uint64_t arguments[4], int flags);
