/*
 * A socket's state is stored in the access and modification times of its inode, which the kernel does not use. The
 * state thus has the socket's lifetime, follows it to another job's broker, and is readable where pidfd_getfd() is
 * refused.
 */
#include "state.h"
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

const struct in6_addr LINK_LOCAL_ADDRESS = {.s6_addr = {0xfe, 0x80, [15] = 1}};

typedef union {
  SocketState state;
  time_t seconds[2];
} EncodedState;
_Static_assert(sizeof(SocketState) == 2 * sizeof(time_t), "SocketState must have the size of two timestamps");

/* The kernel does not reset the times of a new socket's inode, so they may be those of a closed socket. */
static long get_inode_tag(const struct stat *status) { return 1 + (long)(status->st_ino % 999999999); }

ino_t read_socket_state(const Notification *call, SocketState *state) {
  struct stat status;
  *state = (SocketState){0};
  if (stat(get_job_fd_path(call, (int)call->args[0]).text, &status) || !S_ISSOCK(status.st_mode)) return 0;
  if (status.st_atim.tv_nsec == get_inode_tag(&status))
    *state = (EncodedState){.seconds = {status.st_atime, status.st_mtime}}.state;
  return status.st_ino;
}

/* The job may have replaced the call's descriptor with that of a file, which must not change. */
void write_socket_state(const Notification *call, int fd, const SocketState *state) {
  EncodedState encoded_state = {*state};
  int path_fd = fd < 0 ? open(get_job_fd_path(call, (int)call->args[0]).text, O_PATH | O_CLOEXEC) : dup(fd);
  struct statfs file_system;
  struct stat status;
  if (path_fd < 0) return;
  if (!fstatfs(path_fd, &file_system) && file_system.f_type == SOCKFS_MAGIC && !fstat(path_fd, &status)) {
    struct timespec times[] = {{encoded_state.seconds[0], get_inode_tag(&status)}, {encoded_state.seconds[1], 0}};
    utimensat(path_fd, "", times, AT_EMPTY_PATH);
  }
  close(path_fd);
}

bool parse_endpoint(const Address *address, Endpoint *endpoint) {
  const struct in6_addr *ipv6_address = &address->v6.sin6_addr;
  in_port_t port = address->v4.sin_port;
  if (address->any.sa_family != AF_INET && address->any.sa_family != AF_INET6) return false;
  if (address->any.sa_family == AF_INET) *endpoint = (Endpoint){ntohl(address->v4.sin_addr.s_addr), port, FORMAT_IPV4};
  else if (IN6_IS_ADDR_V4MAPPED(ipv6_address))
    *endpoint = (Endpoint){ntohl(ipv6_address->s6_addr32[3]), port, FORMAT_IPV4_MAPPED};
  else if (IN6_IS_ADDR_UNSPECIFIED(ipv6_address)) *endpoint = (Endpoint){INADDR_ANY, port, FORMAT_IPV6};
  else if (IN6_IS_ADDR_LOOPBACK(ipv6_address) || IN6_ARE_ADDR_EQUAL(ipv6_address, &LINK_LOCAL_ADDRESS))
    *endpoint = (Endpoint){INADDR_LOOPBACK, port, FORMAT_IPV6};
  else return false;
  return endpoint->host == INADDR_ANY || endpoint->host >> 24 == IN_LOOPBACKNET;
}

socklen_t format_endpoint(Endpoint endpoint, Address *address) {
  *address = (Address){.storage = {0}};
  if (endpoint.format == FORMAT_IPV4) {
    address->v4 = (struct sockaddr_in){AF_INET, endpoint.port, {htonl(endpoint.host)}, {0}};
    return sizeof address->v4;
  }
  address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = endpoint.port};
  if (endpoint.format == FORMAT_IPV6) address->v6.sin6_addr = endpoint.host ? in6addr_loopback : in6addr_any;
  else address->v6.sin6_addr = (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), htonl(endpoint.host)}};
  return sizeof address->v6;
}
