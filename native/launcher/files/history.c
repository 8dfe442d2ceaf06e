#include "history.h"
#include "access.h"
#include "writes.h"

#define INITIAL_CAPACITY 1024
#define MAX_NAME_LOG_BYTES (1 << 26)

/* An open-addressing set of the keys of the inodes that the job created. An empty slot is 0. */
static uint64_t *created_keys;
static size_t key_count, key_capacity;
/* The recording's file of the names that the job created without a query (src/workspace/history/name-log.ts). */
static int name_log_fd = -1;
static long name_log_bytes;

/* Includes the birth time, since an inode number is reused. Returns 0 if the file system has no birth times. */
static uint64_t get_inode_key(int directory_fd, const char *name, struct statx *status) {
  if (syscall(SYS_statx, directory_fd, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_INO | STATX_BTIME, status) ||
      !(status->stx_mask & STATX_BTIME))
    return 0;
  uint64_t birth_ns = status->stx_btime.tv_sec * 1000000000ULL + status->stx_btime.tv_nsec;
  return (status->stx_ino * 0x9e3779b97f4a7c15ULL) ^ birth_ns;
}

/* Returns the slot that has `key`, or the empty slot for it. */
static uint64_t *find_slot(uint64_t key) {
  size_t index = (key >> 32) % key_capacity;
  while (created_keys[index] && created_keys[index] != key) index = (index + 1) % key_capacity;
  return &created_keys[index];
}

static void grow_key_set(void) {
  uint64_t *old_keys = created_keys;
  size_t old_capacity = key_capacity;
  key_capacity = old_capacity ? 2 * old_capacity : INITIAL_CAPACITY;
  if (!(created_keys = calloc(key_capacity, sizeof *created_keys))) exit_with_errno("calloc");
  for (size_t index = 0; index < old_capacity; index++) *find_slot(old_keys[index]) = old_keys[index];
  free(old_keys);
}

void record_creation(int directory_fd, const char *name) {
  uint64_t key = get_inode_key(directory_fd, name, &(struct statx){0});
  if (2 * ++key_count > key_capacity) grow_key_set();
  *find_slot(key) = key;
}

static bool was_created(int directory_fd, const char *name, struct statx *status) {
  return key_count > 0 && *find_slot(get_inode_key(directory_fd, name, status)) != 0;
}

static long request_preservation(const char *path, const char *intent) {
  Response response;
  Query query = {"preserve", path, intent, .flags = name_log_fd < 0 && streq(intent, "create")};
  long verdict = query_daemon(NULL, query, -1, &response);
  if (verdict != VERDICT_FILE) return verdict;
  name_log_fd = response.fd;
  return name_log_fd < 0 ? -ENFILE : 0;
}

/* Precedes the creation, since the broker can be killed at any time. */
static long log_name(unsigned long long directory_inode, const char *name) {
  if (name_log_fd < 0 || name_log_bytes >= MAX_NAME_LOG_BYTES) return 0;
  char record[NAME_MAX + 32];
  long length = snprintf(record, sizeof record, "%llu/%.*s", directory_inode, NAME_MAX, name) + 1;
  name_log_bytes += length;
  return write(name_log_fd, record, length) == length ? 0 : -ENOSPC;
}

/* Whether the path of an open file still names it. */
static bool has_path(const char *path, const struct stat *status) {
  struct stat named_status;
  return lstat(path, &named_status) == 0 && named_status.st_ino == status->st_ino;
}

long preserve_target(const Target *target, const Classification *classification, const char *intent) {
  if (!classification->is_guarded) return 0;
  struct statx status = {0};
  if (was_created(target->directory_fd, target->exists ? target->name : "", &status)) {
    if (!target->exists) return log_name(status.stx_ino, target->name);
    bool is_directory_move = S_ISDIR(target->status.st_mode) && streq(intent, "move");
    return is_directory_move ? request_preservation(target->path, "moveCreated") : 0;
  }
  if (*target->name || has_path(target->path, &target->status)) return request_preservation(target->path, intent);
  /* The remaining link of an unlinked file may be the history's, which a job must not change. */
  return target->status.st_nlink > 0 ? -EACCES : 0;
}

long detach_hard_link(const Target *target, const Classification *classification) {
  bool is_linked = target->exists && S_ISREG(target->status.st_mode) && target->status.st_nlink > 1;
  if (!classification->is_guarded || !is_linked || was_created(target->directory_fd, target->name, &(struct statx){0}))
    return 0;
  if (acquire_exclusive_lock()) return RETRY_SYSCALL;
  Response response;
  long verdict = query_daemon(NULL, (Query){.operation = "detach", .path = target->path}, -1, &response);
  if (verdict != VERDICT_DONE) return verdict;
  record_creation(AT_FDCWD, target->path);
  return RETRY_SYSCALL;
}

static void report_open_file(int fd, const struct stat *status) {
  char path[PATH_MAX];
  Response response;
  ssize_t length = readlink(get_fd_path(fd).text, path, sizeof path - 1);
  path[length < 0 ? 0 : length] = 0;
  if (has_path(path, status)) query_daemon(NULL, (Query){.operation = "openFile", .path = path}, -1, &response);
}

void rotate_recording(void) {
  Response response;
  sweep_tracked_files();
  visit_tracked_files(report_open_file);
  if (query_daemon(NULL, (Query){.operation = "rotate", .path = ""}, -1, &response) < 0) return;
  free(created_keys);
  created_keys = NULL;
  key_count = key_capacity = name_log_bytes = 0;
  if (name_log_fd >= 0) close(name_log_fd);
  name_log_fd = -1;
}
