/*
 * Compares resolve_path() with the kernel. This process is the broker. A child process is the job, and resolves the
 * same path with openat(O_PATH). Both must get the same errno, or the same inode and the same real path.
 */
#include "../../native/launcher/files/resolver.h"
#include "fixture.h"
#include <sys/mman.h>
#include <sys/socket.h>

#define DEEP_DIRECTORY_COUNT 15
#define SYMLINK_CHAIN_LENGTH 42
#define JOB_FD_COUNT 12
#define JOB_SOCKET_FD 100
/* scripts/fuzz/launcher mounts a second procfs here. */
#define SECOND_PROC "/second-proc"

typedef struct {
  int directory_fd, flags, error;
  char path[PATH_MAX], real_path[PATH_MAX + 1];
  struct stat status;
} KernelLookup;

static KernelLookup *lookup;
static pid_t job_pid;
static int job_socket;
static struct stat broker_only_file;
static char long_name[NAME_MAX + 1], long_path[PATH_MAX], job_pid_text[16], broker_pid_text[16], broker_proc[32];
static const char *root_path;
static size_t symlink_bytes;

bool is_notification_valid(const Notification *call) { return call != NULL; }

static void count_symlink_bytes(const Notification *call, const char *path) {
  (void)call;
  struct stat status;
  assert(lstat(path, &status) == 0 && S_ISLNK(status.st_mode));
  symlink_bytes += status.st_size;
}

static void create_file(const char *path) { assert(mknod(path, S_IFREG | 0600, 0) == 0); }

static void create_tree(void) {
  memset(long_name, 'n', NAME_MAX);
  for (int depth = 0; depth < DEEP_DIRECTORY_COUNT; depth++)
    assert(mkdir(strcat(strcat(long_path, long_name), "/"), 0700) == 0);
  assert(!mkdir("a", 0700) && !mkdir("a/b", 0700) && !mkdir("a/..b", 0700) && !mkdir("x", 0) && !mkfifo("p", 0600));
  assert(!mkdir("a/b (deleted)", 0700) && !mkdir("removed", 0700));
  const char *files[] = {"f", "a/f", "a/b/f", "f (deleted)", "unlinked"};
  for (size_t index = 0; index < sizeof files / sizeof *files; index++) create_file(files[index]);
  const char *symlinks[][2] = {
      {"d", long_path},
      {"l", "l"},
      {"m", "a/m"},
      {"a/m", "../m"},
      {"s", "."},
      {"u", ".."},
      {"r", "/"},
      {"t", root_path},
      {"b", "a/b"},
      {"a/b/u", "../.."},
      {"g", "f"},
      {"h", "f/"},
      {"i", "a//"},
      {"j", "missing"},
      {"k", "missing/f"},
      {"o", "/proc/self"},
      {"q", "/proc/self/fd"},
      {"v", "/proc/thread-self/cwd"},
      {"w", "/proc/self/root"},
      {"y", broker_proc},
      {"z", "x/f"},
      {"self", "a"},
  };
  for (size_t index = 0; index < sizeof symlinks / sizeof *symlinks; index++)
    assert(symlink(symlinks[index][1], symlinks[index][0]) == 0);
  /* cN takes N symlinks to reach `a`, and the kernel follows at most 40. */
  for (int index = 1; index <= SYMLINK_CHAIN_LENGTH; index++) {
    char name[16], text[16];
    snprintf(name, sizeof name, "c%d", index);
    snprintf(text, sizeof text, "c%d", index - 1);
    assert(symlink(index == 1 ? "a" : text, name) == 0);
  }
}

static _Noreturn void run_job(int socket) {
  assert(dup2(socket, JOB_SOCKET_FD) == JOB_SOCKET_FD && syscall(SYS_close_range, 3, JOB_SOCKET_FD - 1, 0) == 0);
  const char *paths[] = {"a/b", "/proc", "f", "g", "unlinked", "removed", "f (deleted)", "a/b (deleted)", broker_proc};
  for (size_t index = 0; index < sizeof paths / sizeof *paths; index++)
    assert(open(paths[index], O_PATH | O_NOFOLLOW) >= 0);
  assert(unlink("unlinked") == 0 && rmdir("removed") == 0 && pipe((int[2]){0}) == 0);
  for (char byte = 0; write(JOB_SOCKET_FD, &byte, 1) == 1 && read(JOB_SOCKET_FD, &byte, 1) == 1;) {
    int fd = openat(lookup->directory_fd, lookup->path, O_PATH | lookup->flags);
    lookup->error = fd < 0 ? errno : 0;
    if (fd < 0) continue;
    ssize_t length = readlink(get_fd_path(fd).text, lookup->real_path, PATH_MAX);
    lookup->real_path[length < 0 ? 0 : length] = 0;
    assert(fstat(fd, &lookup->status) == 0 && close(fd) == 0);
  }
  _exit(0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  root_path = enter_temporary_directory();
  snprintf(broker_pid_text, sizeof broker_pid_text, "%d", getpid());
  snprintf(broker_proc, sizeof broker_proc, "/proc/%d", getpid());
  create_tree();
  configure_resolver(count_symlink_bytes, NULL);
  lookup = mmap(NULL, sizeof *lookup, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int socket_fds[2];
  assert(fstat(memfd_create("broker", 0), &broker_only_file) == 0 &&
         socketpair(AF_UNIX, SOCK_STREAM, 0, socket_fds) == 0);
  if ((job_pid = fork()) == 0) run_job(socket_fds[1]);
  snprintf(job_pid_text, sizeof job_pid_text, "%d", job_pid);
  job_socket = socket_fds[0];
  /* A relative path must not depend on the broker's working directory. */
  assert(close(socket_fds[1]) == 0 && read(job_socket, &(char){0}, 1) == 1 && chdir("/") == 0);
  /* The first call opens the descriptors that the resolver caches. */
  SCOPED_TARGET(target);
  assert(resolve_path(&(Notification){.pid = job_pid}, AT_FDCWD, ".", LAST_FOLLOW, &target) == 0);
  return 0;
}

/* A small byte expands to a string that mutation would rarely generate. Returns false if the path is too long. */
static bool expand_path(char *path, const uint8_t *data, size_t size) {
  const char *tokens[] = {"",       long_name,    long_path,       root_path, job_pid_text,   broker_pid_text,
                          "/proc/", "self/",      "../",           "fd/",     "thread-self/", "task/",
                          "cwd/",   "root/",      "exe",           "mem",     "c39/",         "c40/",
                          "/dev/",  " (deleted)", SECOND_PROC "/", "ns/net",  "mounts"};
  size_t length = *path = 0;
  for (size_t index = 0; index < size && length < PATH_MAX; index++) {
    const char *part = data[index] < sizeof tokens / sizeof *tokens ? tokens[data[index]] : (char[]){data[index], 0};
    length += snprintf(path + length, PATH_MAX - length, "%s", part);
  }
  return length < PATH_MAX;
}

static bool is_same_inode(const struct stat *a, const struct stat *b) {
  return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static void run_kernel_lookup(int directory_fd, const char *path, LastComponent last_component) {
  size_t length = strlen(path);
  /* mkdir(), unlink() and rename() do not follow a symlink before a trailing slash. */
  while (last_component == LAST_ENTRY && length > 1 && path[length - 1] == '/') length--;
  snprintf(lookup->path, sizeof lookup->path, "%.*s", (int)length, path);
  lookup->directory_fd = directory_fd;
  lookup->flags = last_component == LAST_FOLLOW ? 0 : O_NOFOLLOW;
  assert(write(job_socket, "", 1) == 1 && read(job_socket, &(char){0}, 1) == 1);
  if (lookup->error) return;
  /* An unlinked file keeps its last name. */
  char *suffix = strstr(lookup->real_path, " (deleted)");
  if (suffix && lookup->status.st_nlink == 0) *suffix = 0;
}

/* The resolver refuses its own /proc directory, a second procfs, and paths whose expansion exceeds PATH_MAX. */
static bool is_intended_refusal(long result, const char *path, const Target *target) {
  if (result == -EACCES) return is_within(target->path, broker_proc) || is_within(target->path, SECOND_PROC);
  return result == -ENAMETOOLONG &&
         strlen(root_path) + strlen("/a/b (deleted)/") + strlen(path) + symlink_bytes >= PATH_MAX;
}

static bool matches_kernel(long result, const Target *target) {
  if (result < 0 || !target->exists) return lookup->error == (result < 0 ? -result : ENOENT);
  struct stat opened_status;
  int fd = open_target(target, O_PATH | O_NOFOLLOW, 0);
  assert(fd >= 0 && fstat(fd, &opened_status) == 0 && close(fd) == 0);
  return !lookup->error && is_same_inode(&target->status, &lookup->status) &&
         is_same_inode(&opened_status, &lookup->status) && streq(target->path, lookup->real_path);
}

/* The rules for a new file depend on `path`, which must be the real path of its directory and then its name. */
static bool has_real_parent(const Target *target) {
  char expected_path[2 * PATH_MAX] = "";
  struct stat directory_status;
  assert(fstat(target->directory_fd, &directory_status) == 0);
  assert(readlink(get_fd_path(target->directory_fd).text, expected_path, PATH_MAX) > 0);
  if (directory_status.st_nlink == 0) *strstr(expected_path, " (deleted)") = 0;
  return streq(target->path, strcat(strcat(expected_path, streq(expected_path, "/") ? "" : "/"), target->name));
}

static int get_lowest_free_fd(void) {
  int fd = dup(job_socket);
  close(fd);
  return fd;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char path[PATH_MAX];
  if (size < 2 || !expand_path(path, data + 1, size - 1) || !*path) return -1;
  LastComponent last_component = (data[0] & 3) % 3;
  int directory_fd = data[0] & 4 ? 3 + (data[0] >> 3) % JOB_FD_COUNT : AT_FDCWD, free_fd = get_lowest_free_fd();
  run_kernel_lookup(directory_fd, path, last_component);

  SCOPED_TARGET(target);
  symlink_bytes = 0;
  long result = resolve_path(&(Notification){.pid = job_pid}, directory_fd, path, last_component, &target);
  if (!is_intended_refusal(result, path, &target) && !matches_kernel(result, &target)) {
    fprintf(stderr, "path=%s directory_fd=%d last=%d\nresolver: result=%ld path=%s\nkernel: errno=%d path=%s\n", path,
            directory_fd, last_component, result, target.path, lookup->error, lookup->error ? "" : lookup->real_path);
    abort();
  }
  if (result == 0) assert(!is_within(target.path, broker_proc) && (target.exists || has_real_parent(&target)));
  if (result == 0 && target.exists) {
    assert(!is_same_inode(&target.status, &broker_only_file));
    assert(!is_within(target.path, SECOND_PROC) || !streq(target.name, "mem"));
  }
  close_target(&target);
  assert(get_lowest_free_fd() == free_fd);
  return 0;
}
