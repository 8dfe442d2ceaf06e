#include "socket-names.h"
#include "caller.h"
#include "redirects.h"
#include <stddef.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define MAX_SOCKET_NAMES 256

typedef struct {
  ino_t inode;
  struct sockaddr_un address;
} SocketName;

static SocketName name_table[MAX_SOCKET_NAMES];
static unsigned long name_count;

void record_socket_name(int fd, const char *path) {
  struct stat status;
  if (fstat(fd, &status)) return;
  SocketName *name = &name_table[name_count++ % MAX_SOCKET_NAMES];
  *name = (SocketName){status.st_ino, {.sun_family = AF_UNIX}};
  snprintf(name->address.sun_path, sizeof name->address.sun_path, "%.107s", path);
}

static int get_address_length(const struct sockaddr_un *address) {
  return (int)(offsetof(struct sockaddr_un, sun_path) + strlen(address->sun_path) + 1);
}

int convert_unix_address(struct sockaddr_un *address) {
  char path[PATH_MAX];
  if (address->sun_family != AF_UNIX || *address->sun_path != '/') return 0;
  snprintf(path, sizeof path, "%.107s", address->sun_path);
  if (!convert_to_job_path(path) || streq(path, address->sun_path) || strlen(path) >= sizeof address->sun_path)
    return 0;
  memcpy(address->sun_path, path, strlen(path) + 1);
  return get_address_length(address);
}

/* The name of an accepted socket, or of a peer, is the host path that the broker bound. */
static long convert_real_name(const Notification *call) {
  struct sockaddr_un address = {0};
  int fd = duplicate_caller_fd(call, (int)call->args[0]);
  if (fd < 0) return CONTINUE_SYSCALL;
  syscall(call->nr, fd, &address, &(socklen_t){sizeof address - 1});
  close(fd);
  int address_length = convert_unix_address(&address);
  return address_length ? write_socket_name(call, &address, address_length) : CONTINUE_SYSCALL;
}

long emulate_unix_name(const Notification *call, ino_t inode) {
  if (!inode) return CONTINUE_SYSCALL;
  for (const SocketName *name = name_table; call->nr == SYS_getsockname && name < name_table + MAX_SOCKET_NAMES; name++)
    if (name->inode == inode) return write_socket_name(call, &name->address, get_address_length(&name->address));
  return convert_real_name(call);
}
