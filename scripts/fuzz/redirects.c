/*
 * Compares redirects with bind mounts. A child process has the mounts in a namespace of its own, and the kernel
 * resolves each path under that child's root. The same input is also the "#!" line of a script that the job executes.
 */
#include "../../native/launcher/files/redirects.h"
#include "../../native/launcher/descriptors.h"
#include "../../native/launcher/files/continuation.h"
#include "../../native/launcher/files/restart.h"
#include "fixture.h"
#include <linux/openat2.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>

/* Pairs of a path and its target, parents first. `t/w` and `t/g` are identity redirects. */
static const char *const TEST_REDIRECTS[][2] = {
    {"t", "HOST/t"}, {"t/w", "t/w"}, {"t/g", "t/g"}, {"t/w/c", "HOST/c"}, {"a/v", "HOST/v"}};
#define REDIRECT_COUNT (sizeof TEST_REDIRECTS / sizeof *TEST_REDIRECTS)

static const char *root_path;
static int mounted_root_fd, script_fd;

bool is_notification_valid(const Notification *call) { return call != NULL; }

long restart_call(const Notification *call, int path_index, const char *path, const char *const *argv, int argv_count) {
  (void)call;
  assert(path_index == 0 && *path == '/' && argv_count <= 3);
  for (int index = 0; index < argv_count; index++) assert(*argv[index] && !strchr(argv[index], '\n'));
  return RESPONSE_SENT;
}

static char *get_absolute_path(const char *name) {
  char *path;
  assert(asprintf(&path, "%s/%s", root_path, name) > 0);
  return path;
}

static void create_tree(void) {
  const char *directories[] = {"t",    "t/w",    "t/w/c",    "t/s",      "a",      "a/v",
                               "HOST", "HOST/t", "HOST/t/w", "HOST/t/a", "HOST/c", "HOST/v"};
  for (size_t index = 0; index < sizeof directories / sizeof *directories; index++)
    assert(mkdir(directories[index], 0700) == 0);
  const char *files[] = {"f", "t/f", "t/g", "t/w/f", "HOST/t/f", "HOST/t/g", "HOST/c/f", "HOST/v/f"};
  for (size_t index = 0; index < sizeof files / sizeof *files; index++) assert(mknod(files[index], 0700, 0) == 0);
  const char *symlinks[][2] = {{"l", "t"},
                               {"m", "t/w/c/f"},
                               {"HOST/t/l", "../a/v"},
                               {"HOST/t/m", "w/.."},
                               {"t/w/l", get_absolute_path("t/a")},
                               {"t/w/m", "../g"},
                               {"HOST/c/l", "../.."},
                               {"HOST/v/l", "l"},
                               {"HOST/v/m", "../../t/missing"}};
  for (size_t index = 0; index < sizeof symlinks / sizeof *symlinks; index++)
    assert(symlink(symlinks[index][1], symlinks[index][0]) == 0);
}

static _Noreturn void create_mounts_and_pause(int ready_fd) {
  int target_fds[REDIRECT_COUNT];
  assert(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
  for (size_t index = 0; index < REDIRECT_COUNT; index++) target_fds[index] = open(TEST_REDIRECTS[index][1], O_PATH);
  for (size_t index = 0; index < REDIRECT_COUNT; index++)
    assert(mount(get_fd_path(target_fds[index]).text, TEST_REDIRECTS[index][0], NULL, MS_BIND, NULL) == 0);
  assert(write(ready_fd, "", 1) == 1);
  for (;;) pause();
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  root_path = enter_temporary_directory();
  create_tree();
  int pipe_fds[2];
  assert(pipe(pipe_fds) == 0 && (script_fd = open("script", O_CREAT | O_WRONLY, 0700)) >= 0);
  pid_t child_pid = fork();
  if (child_pid == 0) create_mounts_and_pause(pipe_fds[1]);
  char child_root[32];
  snprintf(child_root, sizeof child_root, "/proc/%d/root", child_pid);
  assert(close(pipe_fds[1]) == 0 && read(pipe_fds[0], &(char){0}, 1) == 1);
  assert((mounted_root_fd = open(child_root, O_PATH)) >= 0);

  Message message = {0};
  append_long(&message, REDIRECT_COUNT);
  for (size_t index = 0; index < 2 * REDIRECT_COUNT; index++)
    append_string(&message, get_absolute_path(TEST_REDIRECTS[index / 2][index % 2]));
  configure_redirects(&message);
  return 0;
}

static void execute_script(const uint8_t *data, size_t size) {
  assert(ftruncate(script_fd, 0) == 0 && pwrite(script_fd, "#!", 2, 0) == 2 && pwrite(script_fd, data, size, 2) >= 0);
  Notification call = {.pid = getpid(), .nr = SYS_execve};
  SCOPED_TARGET(script);
  assert(resolve_path(&call, AT_FDCWD, "script", LAST_FOLLOW, &script) == 0);
  assert(continue_call(&call, "script", &script) < 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 2) return -1;
  execute_script(data, size);
  const char *tokens[] = {"/t", "/w", "/c", "/a", "/v", "/f", "/g", "/l", "/m", "/s", "/..", "/.", "/"};
  char path[PATH_MAX];
  char *end = stpcpy(path, root_path);
  for (size_t index = 1; index < size; index++)
    end = stpcpy(end, tokens[data[index] % (sizeof tokens / sizeof *tokens)]);
  bool follows_symlink = data[0] & 1;

  SCOPED_TARGET(target);
  long result = resolve_path(NULL, AT_FDCWD, path, follows_symlink ? LAST_FOLLOW : LAST_NO_FOLLOW, &target);
  if (result == 0 && !target.exists) result = -ENOENT;
  int fd;
  do fd = open_resolved_fd(mounted_root_fd, path, O_PATH | (follows_symlink ? 0 : O_NOFOLLOW), 0, RESOLVE_IN_ROOT);
  while (fd < 0 && errno == EAGAIN);
  long kernel_result = fd < 0 ? -errno : 0;
  char kernel_path[PATH_MAX] = "";
  struct stat status = {0};
  if (fd >= 0)
    assert(readlink(get_fd_path(fd).text, kernel_path, PATH_MAX - 1) > 0 && !fstat(fd, &status) && !close(fd));
  if (result == kernel_result && (result < 0 || (target.status.st_ino == status.st_ino &&
                                                 convert_to_job_path(target.path) && streq(target.path, kernel_path))))
    return 0;
  fprintf(stderr, "path=%s\nresolver: result=%ld path=%s\nkernel: result=%ld path=%s\n", path, result, target.path,
          kernel_result, kernel_path);
  abort();
}
