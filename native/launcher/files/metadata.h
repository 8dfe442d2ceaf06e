/*
 * The calls that read file metadata. Hidden files are reported as absent, and quarantined files as present. The broker
 * makes each call on the entry that it resolved, except chdir() and execve(), which only the job itself can make.
 */
#pragma once
#include "access.h"

typedef enum {
  GET_STAT,
  GET_STATX,
  GET_STATFS,
  GET_ACCESS,
  READ_LINK,
  GET_XATTR,
  LIST_XATTRS,
  ADD_WATCH,
  CHANGE_DIRECTORY,
  EXECUTE,
} MetadataCall;

/* `flags` are AT_* flags. `values` are the call's arguments after its path, without the flags of statx(). */
long emulate_metadata_call(const Notification *call, MetadataCall kind, int directory_fd, uint64_t address, int flags,
                           const unsigned long long *values);

/* An open() with O_PATH, or with O_DIRECTORY and no write access. It gives no content, so the kernel makes it. */
long emulate_path_open(const Notification *call, int directory_fd, uint64_t address, int flags);

long emulate_getcwd(const Notification *call, uint64_t address, size_t size);

long emulate_getdents(const Notification *call, int fd, uint64_t address, unsigned size);
