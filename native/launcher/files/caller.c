#include "caller.h"
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define PIDFD_THREAD_FLAG O_EXCL /* Linux 6.9 */
#define PTS_MAJOR 136
/* git status uses 20 threads. A smaller cache would miss on every call. */
#define MAX_CACHED_THREADS 64

/* The descriptors refer to the thread itself, so they stay valid for it only, even if its id is reused. */
typedef struct {
  pid_t thread_id;
  int proc_fd, pidfd;
  int status_fd;             /* Negative until its first use */
  uint64_t verified_call_id; /* The last notification for which the thread was verified to be alive */
} Thread;

static Thread threads[MAX_CACHED_THREADS];
static unsigned next_thread_index;

static Thread *find_cached_thread(pid_t thread_id) {
  for (Thread *thread = threads; thread < threads + MAX_CACHED_THREADS; thread++)
    if (thread->thread_id == thread_id) return thread;
  return NULL;
}

/* Returns the calling thread, or NULL with errno set if it has exited. */
static Thread *get_thread(const Notification *call) {
  Thread *thread = find_cached_thread(call->pid);
  struct stat status;
  /* A lookup in the directory of a thread that has exited fails. */
  if (thread && (thread->verified_call_id == call->id || fstatat(thread->proc_fd, ".", &status, 0) == 0)) return thread;

  if (!thread) thread = &threads[next_thread_index++ % MAX_CACHED_THREADS];
  if (thread->thread_id) close(thread->proc_fd), close(thread->pidfd), close(thread->status_fd);
  char path[32];
  snprintf(path, sizeof path, "/proc/%d", call->pid);
  *thread = (Thread){call->pid, open(path, O_PATH | O_CLOEXEC), .status_fd = -1, .verified_call_id = call->id};
  /* Before Linux 6.9, only a process's first thread has a pidfd. */
  thread->pidfd = (int)syscall(SYS_pidfd_open, call->pid, PIDFD_THREAD_FLAG);
  if (thread->pidfd < 0) thread->pidfd = (int)syscall(SYS_pidfd_open, call->pid, 0);
  if (thread->proc_fd >= 0 && is_notification_valid(call)) return thread;
  close(thread->proc_fd), close(thread->pidfd);
  *thread = (Thread){0};
  errno = ESRCH;
  return NULL;
}

/* Reads the start of a file as a string. */
static bool read_text(int fd, char *text, size_t size) {
  ssize_t length = pread(fd, text, size - 1, 0);
  text[length < 0 ? 0 : length] = 0;
  return length > 0;
}

static bool read_proc_file(const Notification *call, const char *name, char *text, size_t size) {
  Thread *thread = get_thread(call);
  int fd = thread ? openat(thread->proc_fd, name, O_RDONLY | O_CLOEXEC) : -1;
  if (fd < 0) return false;
  bool has_text = read_text(fd, text, size);
  close(fd);
  return has_text;
}

/* The file stays open, since each creation of a file reads it. */
static bool read_status_file(const Notification *call, char *text, size_t size) {
  Thread *thread = get_thread(call);
  if (thread && thread->status_fd < 0) thread->status_fd = openat(thread->proc_fd, "status", O_RDONLY | O_CLOEXEC);
  return thread && read_text(thread->status_fd, text, size);
}

static bool parse_field(const char *text, const char *label, int base, long long *value) {
  const char *field = strstr(text, label);
  if (field) *value = strtoll(field + strlen(label), NULL, base);
  return field != NULL;
}

bool read_caller(const Notification *call, Caller *caller) {
  char status[256];
  long long mask, process_id;
  /* The Name field comes first, and the kernel escapes newlines in it. */
  if (!read_status_file(call, status, sizeof status) || !parse_field(status, "\nUmask:", 8, &mask) ||
      !parse_field(status, "\nTgid:", 10, &process_id))
    return false;
  const char *name = status + strlen("Name:\t");
  snprintf(caller->name, sizeof caller->name, "%.*s", (int)strcspn(name, "\n"), name);
  caller->umask = mask;
  caller->process_id = (pid_t)process_id;
  return true;
}

bool adopt_caller_umask(const Notification *call) {
  Caller caller;
  if (!read_caller(call, &caller)) return false;
  umask(caller.umask);
  return true;
}

int open_caller_terminal(const Notification *call, int flags) {
  char text[512], path[32];
  char *field = read_proc_file(call, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;
  /* The name is followed by the state, ppid, pgrp, session and tty_nr fields. */
  for (int index = 0; field && index < 5; index++) field = strchr(field + 1, ' ');
  dev_t device = field ? strtoul(field, NULL, 10) : 0;
  errno = ENXIO;
  if (major(device) != PTS_MAJOR) return -1;
  snprintf(path, sizeof path, "/dev/pts/%u", minor(device));
  return open(path, (flags & ~(O_CREAT | O_TRUNC)) | O_NOCTTY | O_CLOEXEC);
}

bool read_caller_fd(const Notification *call, int fd, long long *offset, unsigned *flags) {
  char name[32], text[128];
  long long value;
  snprintf(name, sizeof name, "fdinfo/%d", fd);
  if (!read_proc_file(call, name, text, sizeof text) || !parse_field(text, "pos:", 10, offset) ||
      !parse_field(text, "flags:", 8, &value))
    return false;
  *flags = value;
  return true;
}

bool read_caller_terminal_index(const Notification *call, int fd, long long *index) {
  char name[32], text[256];
  snprintf(name, sizeof name, "fdinfo/%d", fd);
  return read_proc_file(call, name, text, sizeof text) && parse_field(text, "\ntty-index:", 10, index);
}

static int open_thread_fd(const Notification *call, Thread *thread, int fd) {
  if (!thread) return -1;
  int copy_fd = fd == AT_FDCWD ? -1 : (int)syscall(SYS_pidfd_getfd, thread->pidfd, fd, 0);
  char name[32] = "cwd";
  if (copy_fd < 0 && fd != AT_FDCWD) snprintf(name, sizeof name, "fd/%d", fd);
  if (copy_fd < 0) copy_fd = openat(thread->proc_fd, name, O_PATH | O_CLOEXEC);
  if (copy_fd >= 0) thread->verified_call_id = call->id;
  return copy_fd;
}

int open_caller_fd(const Notification *call, int fd) {
  int copy_fd = open_thread_fd(call, find_cached_thread(call->pid), fd);
  return copy_fd >= 0 ? copy_fd : open_thread_fd(call, get_thread(call), fd);
}

int duplicate_caller_fd(const Notification *call, int fd) {
  Caller caller;
  Thread *thread = get_thread(call);
  if (thread && thread->pidfd >= 0) return (int)syscall(SYS_pidfd_getfd, thread->pidfd, fd, 0);
  int pidfd = read_caller(call, &caller) ? (int)syscall(SYS_pidfd_open, caller.process_id, 0) : -1;
  if (pidfd < 0) return -1;
  int copy_fd = (int)syscall(SYS_pidfd_getfd, pidfd, fd, 0), error = errno;
  close(pidfd);
  errno = error;
  return copy_fd;
}
