/* Makes system calls that the broker emulates, and prints each result. The last argument selects the group of calls. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define PRINT_RESULT(call) printf("%s: %s\n", #call, (call) < 0 ? strerrorname_np(errno) : "ok")
#define PROTECTED_FILE ".vscode/tasks.json"

static void print_content(const char *path) {
  char content[64] = "";
  int fd = open(path, O_RDONLY);
  printf("%s: %s\n", path, fd < 0 || read(fd, content, sizeof content - 1) < 0 ? strerrorname_np(errno) : content);
  close(fd);
}

/* The lease holder makes a brokered call before it releases the lease, which would deadlock if the broker blocked. */
static void break_lease(int should_truncate) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGIO);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  int fd = open("leased", O_RDONLY | O_CREAT, 0600), status;
  /* A descriptor that the broker has not closed yet conflicts with the lease. */
  while (fcntl(fd, F_SETLEASE, F_RDLCK) < 0 && errno == EAGAIN) continue;
  if (fork() == 0) _exit((should_truncate ? truncate("leased", 0) : open("leased", O_WRONLY)) < 0);
  sigwaitinfo(&signals, NULL);
  PRINT_RESULT(open("leased", O_WRONLY | O_NONBLOCK));
  PRINT_RESULT(fcntl(fd, F_SETLEASE, F_UNLCK));
  wait(&status);
  printf("status: %d\n", status);
  unlink("leased");
}

static void open_existing_files(void) {
  PRINT_RESULT(mknod("file", S_IFREG | 0600, 0));
  PRINT_RESULT(symlink("file", "symlink"));
  const char *paths[] = {"file", "symlink", ".", "/dev/null"};
  int flags[] = {O_RDONLY,
                 O_WRONLY | O_APPEND,
                 O_RDWR | O_NONBLOCK,
                 O_RDONLY | O_CREAT,
                 O_WRONLY | O_CREAT | O_EXCL,
                 O_WRONLY | O_NOFOLLOW,
                 O_RDONLY | O_NOFOLLOW,
                 O_WRONLY | O_TRUNC};
  for (size_t path_index = 0; path_index < sizeof paths / sizeof *paths; path_index++) {
    for (size_t flag_index = 0; flag_index < sizeof flags / sizeof *flags; flag_index++) {
      int fd = open(paths[path_index], flags[flag_index], 0600);
      printf("%s %o: %s", paths[path_index], flags[flag_index], fd < 0 ? strerrorname_np(errno) : "ok");
      printf(" %o\n", fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK));
    }
  }
  char long_name[NAME_MAX + 8] = "file/";
  memset(long_name + strlen(long_name), 'n', NAME_MAX + 1);
  PRINT_RESULT(open(long_name, O_RDONLY));
  PRINT_RESULT(openat(open("file", O_PATH), long_name + strlen("file/"), O_RDONLY));
}

static void truncate_past_limit(void) {
  signal(SIGXFSZ, SIG_IGN);
  PRINT_RESULT(mknod("file", S_IFREG | 0600, 0));
  PRINT_RESULT(mkfifo("fifo", 0600));
  PRINT_RESULT(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096}));
  PRINT_RESULT(truncate("file", 4096));
  PRINT_RESULT(truncate("file", 4097));
  PRINT_RESULT(truncate("fifo", 0));
  PRINT_RESULT(truncate(".", 0));
}

/* The broker implements a rename or a link of a protected file as a copy. */
static void move_protected_file(void) {
  PRINT_RESULT(rename(PROTECTED_FILE, PROTECTED_FILE));
  PRINT_RESULT(unlink(PROTECTED_FILE "/"));
  PRINT_RESULT(rename(PROTECTED_FILE "/", "new"));
  PRINT_RESULT(rename(PROTECTED_FILE, "new/"));
  PRINT_RESULT(link(PROTECTED_FILE, "existing"));
  PRINT_RESULT(renameat2(AT_FDCWD, PROTECTED_FILE, AT_FDCWD, "existing", RENAME_NOREPLACE));
  print_content(PROTECTED_FILE);
  PRINT_RESULT(link("existing", "hard-link"));
  PRINT_RESULT(rename(PROTECTED_FILE, "existing"));
  print_content("existing");
  print_content("hard-link");
}

static void *print_created_modes(void *label) {
  struct stat file_stat, dir_stat, tmp_stat;
  int fd = open("file", O_CREAT | O_WRONLY, 0666), tmp_fd = open(".", O_TMPFILE | O_WRONLY, 0666);
  if (fstat(fd, &file_stat) || fstat(tmp_fd, &tmp_stat) || mkdir("directory", 0777) || stat("directory", &dir_stat))
    return NULL;
  printf("%s: %o %o %o\n", (char *)label, file_stat.st_mode & 0777, tmp_stat.st_mode & 0777, dir_stat.st_mode & 0777);
  fflush(stdout);
  close(fd), close(tmp_fd), unlink("file"), rmdir("directory");
  return NULL;
}

static void *set_private_umask(void *unused) { return umask(077), unused; }

/* The broker creates files with the caller's umask, which another thread can change and a child process cannot. */
static void change_umask(void) {
  pthread_t thread;
  umask(022);
  print_created_modes("initial");
  pthread_create(&thread, NULL, set_private_umask, NULL);
  pthread_join(thread, NULL);
  print_created_modes("set by a thread");
  if (fork() == 0) print_created_modes("inherited"), umask(0), print_created_modes("child"), _exit(0);
  wait(NULL);
  print_created_modes("parent");
  umask(027);
  pthread_create(&thread, NULL, print_created_modes, "thread");
  pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
  const char *group = argv[argc - 1];
  if (!strcmp(group, "leases")) break_lease(0), break_lease(1);
  if (!strcmp(group, "open")) open_existing_files();
  if (!strcmp(group, "truncate")) truncate_past_limit();
  if (!strcmp(group, "move")) move_protected_file();
  if (!strcmp(group, "umask")) change_umask();
  return 0;
}
