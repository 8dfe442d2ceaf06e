#include "writes.h"
#include "daemon.h"
#include <sys/vfs.h>

#define SWEEP_INTERVAL_MS 25
#define SWEEP_BATCH_SIZE 256
#define BLOCK_BYTES 512
/* A request of this size is checked against current measurements, and against the reserve even with no growth yet. */
#define LARGE_REQUEST_BYTES (1 << 20)

typedef struct {
  int fd;
  dev_t device;
  ino_t inode;
  long block_count;
  /* 1 if the daemon linked the file into the history before the job's unlink(), and otherwise 0 */
  nlink_t history_link_count;
  Inspection inspection;
  /* The file's ctime and size at its last inspection */
  struct timespec inspected_time;
  off_t inspected_size;
} TrackedFile;

static TrackedFile *files;
static size_t file_count, file_capacity, count_after_sweep;
static long next_sweep_ms, growth_bytes, max_growth_bytes, min_free_bytes, free_bytes = LONG_MAX;

void set_disk_limit(long limit_bytes, long reserve_bytes) {
  max_growth_bytes = limit_bytes;
  min_free_bytes = reserve_bytes;
}

void add_disk_growth(long byte_count) { growth_bytes += byte_count; }

static bool is_within_disk_limit(long byte_count) {
  bool ignores_reserve = growth_bytes <= 0 && byte_count < LARGE_REQUEST_BYTES;
  return byte_count <= max_growth_bytes - growth_bytes &&
         (ignores_reserve || byte_count <= free_bytes - min_free_bytes);
}

bool has_disk_space(long byte_count) {
  if (max_growth_bytes == 0 || (byte_count < LARGE_REQUEST_BYTES && is_within_disk_limit(byte_count))) return true;
  sweep_tracked_files();
  return is_within_disk_limit(byte_count);
}

void track_file(int fd, const struct stat *status, Inspection inspection) {
  for (TrackedFile *file = files; file && file < files + file_count; file++) {
    if (file->inode != status->st_ino || file->device != status->st_dev) continue;
    if (inspection > file->inspection) file->inspection = inspection, file->inspected_size = -1;
    close(fd);
    return;
  }
  if (file_count >= count_after_sweep + SWEEP_BATCH_SIZE) sweep_tracked_files();
  if (file_count == 0) next_sweep_ms = get_monotonic_ms() + SWEEP_INTERVAL_MS;
  if (!files || file_count == file_capacity) {
    file_capacity += SWEEP_BATCH_SIZE;
    if (!(files = reallocarray(files, file_capacity, sizeof *files))) exit_with_errno("reallocarray");
  }
  files[file_count++] = (TrackedFile){fd, status->st_dev, status->st_ino, status->st_blocks, 0, inspection, {0}, -1};
}

void track_unlinked_file(int fd, const struct stat *status) {
  struct stat current_status;
  bool is_in_history = fstat(fd, &current_status) == 0 && current_status.st_nlink > status->st_nlink;
  track_file(fd, status, INSPECT_NONE);
  /* A file that was tracked already was written, so the history has a copy. */
  if (files[file_count - 1].fd == fd) files[file_count - 1].history_link_count = is_in_history;
}

void visit_tracked_files(void (*visit)(int fd, const struct stat *status)) {
  struct stat status;
  for (size_t index = 0; index < file_count; index++)
    if (fstat(files[index].fd, &status) == 0) visit(files[index].fd, &status);
}

/* The kernel grants a read lease only if the file has no writer, and a write lease only if it has no other opener. */
static bool is_in_use(int fd, int lease) { return fcntl(fd, F_SETLEASE, lease) < 0 && errno == EAGAIN; }

static void report_credential(TrackedFile *file, int fd, const struct stat *status) {
  if (status->st_nlink == 0 || !is_inspected_size(file->inspection, status->st_size)) return;
  bool has_same_time = memcmp(&file->inspected_time, &status->st_ctim, sizeof status->st_ctim) == 0;
  if (has_same_time && file->inspected_size == status->st_size) return;
  file->inspected_time = status->st_ctim;
  file->inspected_size = status->st_size;
  Response response;
  if (file->inspection == INSPECT_ALL || has_content_marker(fd))
    query_daemon(NULL, (Query){.operation = "authored", .path = "", .flags = file->inspection}, fd, &response);
}

/* Updates `growth_bytes`. Returns whether the file is open for writing, or is unlinked and still open. */
static bool measure_file(TrackedFile *file) {
  struct stat status;
  if (fstat(file->fd, &status)) return false;
  int fd = reopen_fd(file->fd, O_RDONLY | O_NONBLOCK, 0);
  bool is_open = fd < 0 || is_in_use(fd, status.st_nlink > file->history_link_count ? F_RDLCK : F_WRLCK);
  if (fd >= 0 && !is_open) fcntl(fd, F_SETLEASE, F_UNLCK);
  if (fstat(file->fd, &status) == 0) {
    long block_count = is_open || status.st_nlink > file->history_link_count ? status.st_blocks : 0;
    growth_bytes += (block_count - file->block_count) * BLOCK_BYTES;
    file->block_count = block_count;
  }
  if (fd >= 0) {
    report_credential(file, fd, &status);
    close(fd);
  }
  return is_open;
}

void sweep_tracked_files(void) {
  if (file_count == 0) return;
  struct statfs file_system;
  if (fstatfs(files[file_count - 1].fd, &file_system) == 0 && file_system.f_blocks > 0)
    free_bytes = (long)file_system.f_bavail * file_system.f_bsize;

  long previous_growth = growth_bytes;
  size_t open_count = 0;
  for (size_t index = 0; index < file_count; index++) {
    if (measure_file(&files[index])) files[open_count++] = files[index];
    else close(files[index].fd);
  }
  file_count = count_after_sweep = open_count;
  next_sweep_ms = get_monotonic_ms() + SWEEP_INTERVAL_MS;
  bool has_overflowed = growth_bytes > 2 * max_growth_bytes || free_bytes < min_free_bytes / 2;
  if (max_growth_bytes > 0 && growth_bytes > previous_growth && has_overflowed)
    report_operation("overflow", growth_bytes, "", "");
}

int poll_tracked_files(void) {
  if (file_count > 0 && get_monotonic_ms() >= next_sweep_ms) sweep_tracked_files();
  return file_count > 0 ? SWEEP_INTERVAL_MS : -1;
}
