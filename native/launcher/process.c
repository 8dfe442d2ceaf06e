/* Inspects other processes. */
#include "process.h"
#include "common.h"
#include <dirent.h>
#include <sys/uio.h>

/* Counts the threads of `root_pid` and its descendants, zombies included. Sends a nonzero `signal` to each process. */
long walk_process_tree(pid_t root_pid, long max_tasks, int signal) {
  pid_t *queue = malloc((max_tasks + 1) * sizeof *queue);
  if (!queue) return max_tasks;
  long queue_length = 1, task_count = 0;
  queue[0] = root_pid;
  for (long index = 0; index < queue_length; index++) {
    char path[320];
    snprintf(path, sizeof path, "/proc/%d/task", queue[index]);
    DIR *task_directory = opendir(path);
    /* ENOENT and ESRCH mean that the process exited. A job can cause other errors through rlimits, so fail closed. */
    if (!task_directory && errno != ENOENT && errno != ESRCH) task_count = max_tasks;
    for (struct dirent *thread; task_directory && (thread = readdir(task_directory));) {
      if (thread->d_name[0] == '.') continue;
      task_count++;
      snprintf(path, sizeof path, "/proc/%d/task/%s/children", queue[index], thread->d_name);
      FILE *children_file = fopen(path, "re");
      if (!children_file && errno != ENOENT && errno != ESRCH) task_count = max_tasks;
      while (children_file && queue_length <= max_tasks && fscanf(children_file, "%d", &queue[queue_length]) == 1)
        queue_length++;
      if (children_file) fclose(children_file);
    }
    if (task_directory) closedir(task_directory);
    if (signal) kill(queue[index], signal);
  }
  free(queue);
  return task_count;
}

/* Reads up to `size_bytes` bytes of process `pid`. Stops at the first unmapped page. */
ssize_t read_process_memory(pid_t pid, uint64_t address, void *buffer, size_t size_bytes) {
  return process_vm_readv(pid, &(struct iovec){buffer, size_bytes}, 1, &(struct iovec){(void *)address, size_bytes}, 1,
                          0);
}

/* Returns whether all `size_bytes` bytes were written to process `pid`. */
bool write_process_memory(pid_t pid, uint64_t address, const void *data, size_t size_bytes) {
  struct iovec local_iov = {(void *)data, size_bytes}, remote_iov = {(void *)address, size_bytes};
  return process_vm_writev(pid, &local_iov, 1, &remote_iov, 1, 0) == (ssize_t)size_bytes;
}
