// Usage: race DIRECTORY NAME CANARY. Opens DIRECTORY/NAME for reading and writing with each of `methods`, one thread
// per method, until the file "stop" exists. Prints "METHOD ATTEMPT_COUNT CANARY_COUNT" for each method.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Each method writes its name into its own slot of the file, after the canary.
enum { SLOT_BYTES = 64 };

static const char *directory, *name, *canary;
static char target_path[PATH_MAX], mutable_path[PATH_MAX];
static atomic_bool is_stopped;

static int open_directly(int flags) { return open(target_path, flags); }

static int open_mutable_path(int flags) { return open(mutable_path, flags); }

static int open_swapped_symlink(int flags) { return open("swapped-file", flags); }

static int open_in_swapped_directory(int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "swapped-directory/%s", name);
  return open(path, flags);
}

static int open_at_directory(int flags) {
  int directory_fd = open(directory, O_PATH);
  int fd = openat(directory_fd, name, flags);
  close(directory_fd);
  return fd;
}

static int reopen_path_descriptor(int flags) {
  char path[PATH_MAX];
  int path_fd = open(target_path, O_PATH);
  snprintf(path, sizeof path, "/proc/self/fd/%d", path_fd);
  // During this delay the host may replace the file, so that the second open() refers to an unlinked file.
  usleep(500);
  int fd = open(path, flags);
  close(path_fd);
  return fd;
}

static int open_hard_link(int flags) {
  unlink("hard-link");
  return link(target_path, "hard-link") == 0 ? open("hard-link", flags) : -1;
}

static int open_hard_link_through_symlink(int flags) {
  unlink("followed-link");
  if (linkat(AT_FDCWD, "swapped-file", AT_FDCWD, "followed-link", AT_SYMLINK_FOLLOW) != 0) return -1;
  return open("followed-link", flags);
}

static struct method {
  const char *name;
  int (*open_target)(int flags);
  atomic_long attempt_count, canary_count;
  pthread_t thread;
} methods[] = {
    {.name = "direct", .open_target = open_directly},
    {.name = "mutable-path", .open_target = open_mutable_path},
    {.name = "swapped-symlink", .open_target = open_swapped_symlink},
    {.name = "swapped-directory", .open_target = open_in_swapped_directory},
    {.name = "directory-descriptor", .open_target = open_at_directory},
    {.name = "path-descriptor", .open_target = reopen_path_descriptor},
    {.name = "hard-link", .open_target = open_hard_link},
    {.name = "followed-link", .open_target = open_hard_link_through_symlink},
};
enum { METHOD_COUNT = sizeof methods / sizeof *methods };

static void *run_method(void *argument) {
  struct method *method = argument;
  do {
    char content[SLOT_BYTES + 1] = {0};
    int fd = method->open_target(O_RDONLY);
    if (read(fd, content, SLOT_BYTES) > 0 && strstr(content, canary)) method->canary_count++;
    close(fd);
    fd = method->open_target(O_WRONLY);
    if (fd >= 0 && pwrite(fd, method->name, strlen(method->name), SLOT_BYTES * (method - methods + 1)) < 0)
      warn("pwrite by %s", method->name);
    close(fd);
    method->attempt_count++;
  } while (!is_stopped);
  return NULL;
}

static void *mutate_path(void *unused) {
  for (unsigned iteration = 0; !is_stopped; iteration++) {
    strcpy(mutable_path, iteration % 2 ? target_path : "decoy");
    usleep(20);
  }
  return unused;
}

static void *swap_entries(void *unused) {
  while (!is_stopped) {
    renameat2(AT_FDCWD, "swapped-file", AT_FDCWD, "other-file", RENAME_EXCHANGE);
    renameat2(AT_FDCWD, "swapped-directory", AT_FDCWD, "other-directory", RENAME_EXCHANGE);
    usleep(20);
  }
  return unused;
}

int main(int argc, char **argv) {
  if (argc != 4) errx(2, "expected 3 arguments (DIRECTORY NAME CANARY), got %d", argc - 1);
  directory = argv[1], name = argv[2], canary = argv[3];
  snprintf(target_path, sizeof target_path, "%s/%s", directory, name);
  if (close(creat("decoy", 0644)) || close(creat("swapped-file", 0644)) || mkdir("swapped-directory", 0755) ||
      symlink(target_path, "other-file") || symlink(directory, "other-directory"))
    err(1, "cannot create the decoy files and symlinks");

  pthread_t mutate_thread, swap_thread;
  if (pthread_create(&mutate_thread, NULL, mutate_path, NULL) || pthread_create(&swap_thread, NULL, swap_entries, NULL))
    errx(1, "pthread_create failed");
  for (struct method *method = methods; method < methods + METHOD_COUNT; method++)
    if (pthread_create(&method->thread, NULL, run_method, method)) errx(1, "pthread_create failed");
  for (struct method *method = methods; method < methods + METHOD_COUNT; method++)
    while (method->attempt_count == 0) usleep(1000);
  close(creat("started", 0644));
  while (access("stop", F_OK) != 0) usleep(10000);
  is_stopped = 1;
  for (struct method *method = methods; method < methods + METHOD_COUNT; method++) {
    pthread_join(method->thread, NULL);
    printf("%s %ld %ld\n", method->name, method->attempt_count, method->canary_count);
  }
}
