/*
 * Fuzzes the mount steps with one field per input line. System calls are mocks that read their string arguments and
 * succeed or fail according to the input.
 */
#include "../../native/launcher/common.h"
#include "../../native/launcher/descriptors.h"
#include <grp.h>
#include <sched.h>
#include <setjmp.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

static jmp_buf exit_target;
/* One failure bit for each mocked call, rotated after each call. */
static uint32_t failure_bits;

static int get_mock_result(const char *text) {
  failure_bits = failure_bits >> 1 | failure_bits << 31;
  errno = strlen(text) % 2 ? EACCES : ENOENT;
  return failure_bits & 1 ? -1 : 9;
}

static int return_success(void) { return 0; }

static int mock_stat(struct stat *status, ino_t inode) {
  *status = (struct stat){.st_ino = inode, .st_dev = failure_bits >> 1 & 1};
  return 0;
}

static ssize_t mock_write(const char *bytes, size_t size) { return strnlen(bytes, size) ? (ssize_t)size : 0; }

#define open_resolved_fd(directory_fd, path, ...) ((void)(directory_fd), get_mock_result(path))
#define mkdirat(directory_fd, name, mode) ((void)(mode), get_mock_result(name))
#define symlinkat(target, directory_fd, name) (get_mock_result(target) | get_mock_result(name))
#define openat(directory_fd, name, flags, mode) ((void)(mode), get_mock_result(name))
#define write(fd, bytes, size) mock_write(bytes, size)
#define stat(path, status) mock_stat(status, 1)
#define fstat(fd, status) mock_stat(status, 2)
#define syscall(...) get_mock_result("")
#define dprintf(...) (void)0
#define _exit(status) longjmp(exit_target, 1)
#define MOCK_SUCCESS(...) return_success()
#define close MOCK_SUCCESS
#define dup MOCK_SUCCESS
#define ioctl MOCK_SUCCESS
#define setns MOCK_SUCCESS
#define unshare MOCK_SUCCESS
#define umask MOCK_SUCCESS
#define setgroups MOCK_SUCCESS
#define setregid MOCK_SUCCESS
#define setreuid MOCK_SUCCESS
#define setfsuid MOCK_SUCCESS
#define setfsgid MOCK_SUCCESS
#include "../../native/launcher/common.c"
#include "../../native/launcher/user.c"
#include "../../native/launcher/mounts.c"

/* Decodes `body` as a complete message or as steps only, which the fuzzer would rarely reach otherwise. */
static void run_message(char *body, size_t size, bool is_complete) {
  Message message = {body, body, body + size, 0};
  if (setjmp(exit_target)) return;
  if (is_complete) run_mount_steps(&message);
  while (has_next_field(&message)) run_step(&message, (int[]){9, 9}, 2);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 4) return 0;
  for (int is_complete = 0; is_complete < 2; is_complete++) {
    memcpy(&failure_bits, data, 4);
    size_t body_size = size - 4 + 5, offset = 0;
    for (size_t i = 4; i < size; i++) body_size += data[i] == '\n' ? 4 : 0;
    /* The buffer has the exact size, so AddressSanitizer detects a read past its end. */
    char *body = calloc(body_size, 1);
    for (size_t start = 4, end = 4; end <= size; end++) {
      if (end < size && data[end] != '\n') continue;
      uint32_t length = end - start;
      memcpy(body + offset, &length, 4), memcpy(body + offset + 4, data + start, length);
      offset += length + 5, start = end + 1;
    }
    run_message(body, body_size, is_complete);
    free(body);
  }
  return 0;
}
