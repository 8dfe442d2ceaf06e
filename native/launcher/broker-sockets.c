/*
 * Brokered socket calls. The file rules apply to bind(). Landlock filters TCP by port only, so a sandbox in the host's
 * network namespace is denied all TCP, and the broker binds and connects on loopback addresses reserved for it. Before
 * ABI 9 Landlock does not restrict Unix socket paths, so the broker then performs every connect().
 */
#include "broker-sockets.h"
#include "common.h"
#include "descriptors.h"
#include "files/failures.h"
#include "files/access.h"
#include "files/caller.h"
#include "files/calls.h"
#include "files/redirects.h"
#include "files/socket-names.h"
#include "messages.h"
#include "network/datagrams.h"
#include "network/interfaces.h"
#include "network/loopback.h"
#include "network/senders.h"
#include "notification.h"
#include "process.h"
#include <linux/netlink.h>
#include <linux/openat2.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#define MAX_UNBOUND_SOCKETS 256
#define SOCKET_TYPE_MASK 0xf

/* The roots of the Unix socket paths that a job may connect to. Empty if Landlock enforces them. */
static char **socket_roots;

/* Duplicates of the newest sockets not yet bound or connected, if a container's filter refuses pidfd_getfd(). */
static struct {
  int fd;
  ino_t inode;
} unbound_sockets[MAX_UNBOUND_SOCKETS];

void configure_socket_broker(Message *message) {
  configure_loopback(message);
  socket_roots = read_string_list(message);
}

static int get_socket_kind(int family, int type, int protocol) {
  if (family == AF_NETLINK && (type == SOCK_RAW || type == SOCK_DGRAM) && protocol == NETLINK_ROUTE)
    return SOCKET_NETLINK;
  if (family == AF_UNIX && type == SOCK_DGRAM) return SOCKET_UNIX_DATAGRAM;
  if (family != AF_INET && family != AF_INET6) return SOCKET_OTHER;
  if (type == SOCK_STREAM && (!protocol || protocol == IPPROTO_TCP)) return SOCKET_TCP;
  return type == SOCK_DGRAM && (!protocol || protocol == IPPROTO_UDP) ? SOCKET_UDP : SOCKET_OTHER;
}

/* Without SO_BINDTODEVICE, a listen() that the job races would accept on all interfaces. A job cannot reset it. */
static bool confine_socket(int fd, int kind) {
  if (kind != SOCKET_TCP && kind != SOCKET_UDP) return true;
  return !setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3) && (kind == SOCKET_TCP || confine_datagram_socket(fd));
}

static long create_socket(const Notification *call) {
  static int slot_index;
  int family = call->args[0], type = call->args[1], protocol = call->args[2];
  int base_type = type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (base_type & ~SOCKET_TYPE_MASK) return -EINVAL;
  int kind = get_sandbox_address() ? get_socket_kind(family, base_type, protocol) : SOCKET_OTHER;
  if (get_sandbox_address() && family != AF_UNIX && kind == SOCKET_OTHER)
    return family == AF_INET || family == AF_INET6 ? -EPROTONOSUPPORT : -EAFNOSUPPORT;
  /* sendmsg() can address any socket with a datagram, and the broker cannot prevent that. */
  if (*socket_roots && family == AF_UNIX && base_type != SOCK_STREAM && base_type != SOCK_SEQPACKET) return -EACCES;
  int fd = kind == SOCKET_NETLINK ? open_netlink_socket(type & SOCK_NONBLOCK)
                                  : socket(family, type | SOCK_CLOEXEC, protocol);
  if (fd < 0) return -errno;
  struct stat status;
  if (!confine_socket(fd, kind) || fstat(fd, &status)) return close(fd), -EACCES;
  if (kind) write_socket_state(call, fd, &(SocketState){.kind = kind, .flags = family == AF_INET6 ? STATE_IPV6 : 0});
  /* A duplicate keeps the port and the epoll registrations of a socket that the job has closed. */
  bool needs_duplicate = kind != SOCKET_NETLINK && duplicate_caller_fd(call, -1) < 0 && errno != EBADF;
  long result = kind == SOCKET_OTHER || kind == SOCKET_TCP
                    ? inject_fd(call, fd, type & SOCK_CLOEXEC)
                    : inject_fd_in_range(call, fd, FIRST_DATAGRAM_FD, type & SOCK_CLOEXEC);
  if (!needs_duplicate) return close(fd), result;
  slot_index = (slot_index + 1) % MAX_UNBOUND_SOCKETS;
  if (unbound_sockets[slot_index].inode) close(unbound_sockets[slot_index].fd);
  unbound_sockets[slot_index].fd = fd, unbound_sockets[slot_index].inode = status.st_ino;
  return result;
}

/* Returns the index of `inode` in `unbound_sockets`, or -1. */
static int find_unbound_socket(ino_t inode) {
  for (int index = 0; inode && index < MAX_UNBOUND_SOCKETS; index++)
    if (unbound_sockets[index].inode == inode) return index;
  return -1;
}

/* Returns a new descriptor of the call's socket, or -1 with errno set. */
static int duplicate_socket(const Notification *call, ino_t inode) {
  int index = find_unbound_socket(inode);
  return index >= 0 ? dup(unbound_sockets[index].fd) : duplicate_caller_fd(call, (int)call->args[0]);
}

/* Compares devices, since a host directory may be mounted under the sandbox's /tmp. */
static bool is_in_socket_root(const Target *target) {
  struct stat root_status;
  for (char **root = socket_roots; *root; root++)
    if (is_within(target->path, *root))
      return !stat(*root, &root_status) && root_status.st_dev == target->status.st_dev;
  return false;
}

static long connect_unix_socket(const Notification *call, int fd, Address *address) {
  SCOPED_TARGET(target);
  long result = resolve_path(call, AT_FDCWD, address->local.sun_path, LAST_FOLLOW, &target);
  if (!*socket_roots && (!target.is_redirected || streq(target.path, address->local.sun_path))) return CONTINUE_SYSCALL;
  int path_fd = result < 0 ? -1 : open_target(&target, O_PATH | O_NOFOLLOW, 0);
  if (path_fd < 0) return result < 0 ? result : -errno;
  /* Outside the socket roots, the daemon allows only the sockets that the sandbox has bound. */
  Response response;
  if (fstat(path_fd, &target.status)) result = -errno;
  else if (*socket_roots && !is_in_socket_root(&target))
    result = query_daemon(call, (Query){.operation = "connect", .path = target.path}, path_fd, &response);
  snprintf(address->local.sun_path, sizeof address->local.sun_path, "%s", get_fd_path(path_fd).text);
  if (result == 0) result = connect_socket(fd, address, sizeof address->local);
  close(path_fd);
  return result == -EAGAIN && !(fcntl(fd, F_GETFL) & O_NONBLOCK) ? DEFER_SYSCALL : result;
}

/* Reports the address of a bind() or connect(), from which the daemon derives denials. It enforces nothing. */
static void report_address(const Notification *call) {
  Address address = {.storage = {0}};
  size_t address_length = call->args[2] < sizeof address.local ? call->args[2] : sizeof address.local;
  if (read_process_memory(call->pid, call->args[1], &address, address_length) <= 0) return;
  int family = address.any.sa_family;
  bool is_bind = call->nr == SYS_bind;
  if (family == AF_UNIX) {
    SCOPED_TARGET(target);
    if (!is_bind) record_lookup("connect", address.local.sun_path);
    if (*address.local.sun_path &&
        resolve_path(call, AT_FDCWD, address.local.sun_path, is_bind ? LAST_ENTRY : LAST_FOLLOW, &target) == 0)
      report_operation(is_bind ? "bind" : "connect", 0, target.exists ? "file" : "absent", target.path);
    return;
  }
  char address_text[INET6_ADDRSTRLEN], protocol[16] = "";
  JobFdPath fd_path = get_job_fd_path(call, (int)call->args[0]);
  if (is_bind || getxattr(fd_path.text, "system.sockprotoname", protocol, sizeof protocol - 1) < 0) return;
  const void *host = family == AF_INET ? (void *)&address.v4.sin_addr : (void *)&address.v6.sin6_addr;
  if (is_notification_valid(call) && inet_ntop(family, host, address_text, sizeof address_text))
    report_operation("dial", ntohs(address.v4.sin_port), protocol, address_text);
}

/* Returns the address family of `fd`, or of `state` if `fd` is -1. Returns AF_UNSPEC if `fd` is not a socket. */
static int get_socket_family(int fd, const SocketState *state) {
  int family = AF_UNSPEC;
  if (fd < 0) return state->flags & STATE_IPV6 ? AF_INET6 : AF_INET;
  getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
  return family;
}

/* Copies the address of a bind() or connect(). Returns 0, or the kernel's negative errno for bad arguments. */
static int read_address(const Notification *call, int family, bool is_udp, Address *address) {
  socklen_t address_length = call->args[2];
  bool is_socket = family != AF_UNSPEC;
  if (!is_socket && call->nr == SYS_bind) return -ENOTSOCK;
  if (address_length > sizeof address->storage) return -EINVAL;
  int error = read_job_memory(call, call->args[1], address, address_length);
  if (error) return error;
  if (!is_socket) return -ENOTSOCK;
  if (address_length < sizeof address->any.sa_family) return -EINVAL;
  if (family == AF_UNIX)
    return address->any.sa_family != AF_UNIX || address_length > sizeof address->local ? -EINVAL : 0;
  if ((family != AF_INET && family != AF_INET6) || address->any.sa_family == AF_UNSPEC) return 0;
  /* getaddrinfo() connects an IPv6 UDP socket to IPv4 addresses, to sort them. */
  if (is_udp && call->nr == SYS_connect && address->any.sa_family == AF_INET) family = AF_INET;
  if (address_length < (family == AF_INET ? sizeof address->v4 : offsetof(struct sockaddr_in6, sin6_scope_id)))
    return -EINVAL;
  return address->any.sa_family == family ? 0 : -EAFNOSUPPORT;
}

/* Whether `path`, relative to `cwd_fd`, reaches the directory of `target` with no link that dup2() could redirect. */
static bool has_stable_parent(int cwd_fd, const char *path, const Target *target) {
  char parent_path[sizeof(Address) + 1];
  const char *slash = strrchr(path, '/');
  snprintf(parent_path, sizeof parent_path, "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
  int fd = open_resolved_fd(cwd_fd, parent_path, O_PATH, 0, RESOLVE_NO_MAGICLINKS);
  struct stat actual_status, expected_status;
  bool is_same = fd >= 0 && !fstat(fd, &actual_status) && !fstat(target->directory_fd, &expected_status) &&
                 actual_status.st_dev == expected_status.st_dev && actual_status.st_ino == expected_status.st_ino;
  if (fd >= 0) close(fd);
  return is_same;
}

/* Resolves the path of a new Unix socket. Returns 0, or a negative errno if a rule denies it. */
static long check_socket_path(const Notification *call, const Address *address, Target *target) {
  Classification classification;
  Response response;
  long result = resolve_path(call, AT_FDCWD, address->local.sun_path, LAST_ENTRY, target);
  if (result == 0 && target->has_trailing_slash && !target->exists) result = -ENOENT;
  if (result == 0) result = classify_path(target->path, ACCESS_WRITE, &classification);
  if (result == 0 && classification.is_triggered)
    result = query_daemon(call, (Query){.operation = "create", .path = target->path, .mode = S_IFSOCK}, -1, &response);
  return result == -EEXIST ? -EADDRINUSE : result;
}

/* The job's own path is used where possible, since getsockname() returns it. The lock prevents renames meanwhile. */
static long bind_unix_socket(const Notification *call, int fd, Address *address) {
  SCOPED_TARGET(target);
  acquire_exclusive_lock();
  long result = check_socket_path(call, address, &target);
  int cwd_fd = result < 0 ? -1 : open_caller_fd(call, AT_FDCWD);
  if (result == 0) {
    Address job_address = *address;
    if (target.is_redirected && strlen(target.path) < sizeof address->local.sun_path)
      memcpy(address->local.sun_path, target.path, strlen(target.path) + 1);
    bool keeps_path = has_stable_parent(cwd_fd, address->local.sun_path, &target);
    if (!keeps_path) snprintf(address->local.sun_path, sizeof address->local.sun_path, "%.107s", target.name);
    bool is_bound = adopt_caller_umask(call) &&
                    (*address->local.sun_path == '/' || !fchdir(keeps_path ? cwd_fd : target.directory_fd)) &&
                    !bind(fd, &address->any, sizeof address->local);
    result = is_bound ? 0 : -errno;
    if (is_bound && !streq(address->local.sun_path, job_address.local.sun_path))
      record_socket_name(fd, job_address.local.sun_path);
  }
  if (cwd_fd >= 0) close(cwd_fd);
  release_lock();
  return result;
}

/* The broker executes every bind(), since a job could replace the socket and the address of one that is continued. */
static long emulate_bind(const Notification *call, int fd, SocketState *state) {
  Address address = {.storage = {0}};
  long result = fd >= 0 ? read_address(call, get_socket_family(fd, state), false, &address) : -EACCES;
  if (result < 0) return result;
  bool is_unix = address.any.sa_family == AF_UNIX;
  if (is_unix && address.local.sun_path[0]) return bind_unix_socket(call, fd, &address);
  if (get_sandbox_address() && !is_unix) return bind_loopback(fd, state, &address);
  return bind(fd, &address.any, call->args[2]) ? -errno : 0;
}

static long emulate_connect(const Notification *call, int fd, SocketState *state) {
  Address address = {.storage = {0}};
  /* The job can forge `state`, so it decides only if there is no descriptor to act on. */
  int protocol = fd < 0 && state->kind == SOCKET_UDP ? IPPROTO_UDP : 0;
  getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
  bool is_udp = protocol == IPPROTO_UDP;
  int error = fd >= 0 || is_udp ? read_address(call, get_socket_family(fd, state), is_udp, &address) : -EACCES;
  /* EACCES and EPERM mean that the broker has no access to the job, not that an argument is invalid. */
  if (error == -EACCES || error == -EPERM) return *socket_roots ? -EACCES : CONTINUE_SYSCALL;
  if (error) return error;
  bool is_unix = address.any.sa_family == AF_UNIX;
  if (get_sandbox_address() && !is_unix)
    return (is_udp ? connect_datagram_socket : connect_stream)(fd, state, &address);
  if (is_unix && address.local.sun_path[0]) return connect_unix_socket(call, fd, &address);
  if (!*socket_roots) return CONTINUE_SYSCALL;
  return connect_socket(fd, &address, call->args[2]);
}

/* Handles a call that may bind or connect the socket, and so needs a duplicate of it. */
static long emulate_on_duplicate(const Notification *call, ino_t inode, SocketState *state) {
  int fd = duplicate_socket(call, inode);
  if (fd < 0 && errno != EPERM && errno != EACCES && errno != ENOSYS) return -errno;
  SocketState initial_state = *state;
  long result = call->nr == SYS_bind      ? emulate_bind(call, fd, state)
                : call->nr == SYS_connect ? emulate_connect(call, fd, state)
                : call->nr == SYS_listen  ? bind_ephemeral_port(fd, state)
                                          : emulate_send(call, fd, state);
  if (memcmp(state, &initial_state, sizeof *state) != 0) write_socket_state(call, fd, state);
  if (fd >= 0) close(fd);
  /* The stored duplicate is kept after a failed call, for a retry, and for a UDP client, which may connect again. */
  bool is_success = result == 0 || result == CONTINUE_SYSCALL || result == -EINPROGRESS;
  int index = is_success && (state->kind != SOCKET_UDP || call->nr == SYS_bind) ? find_unbound_socket(inode) : -1;
  if (index >= 0) close(unbound_sockets[index].fd), unbound_sockets[index].inode = 0;
  return result;
}

/* Emulates getsockopt(IPV6_V6ONLY) for a socket on which the broker has cleared the option. */
static long report_ipv6_only(const Notification *call) {
  socklen_t size_bytes;
  long result = read_job_memory(call, call->args[4], &size_bytes, sizeof size_bytes);
  if (result < 0 || size_bytes != sizeof(int)) return CONTINUE_SYSCALL;
  return write_job_memory(call, call->args[3], &(int){1}, sizeof(int));
}

/*
 * sendto(), or sendmsg() with no control message, to a Unix socket whose path crosses a redirect. Landlock restricts
 * the broker's send as it would the job's.
 */
static long send_redirected_datagram(const Notification *call, ino_t inode) {
  static char data[1 << 18];
  bool has_header = call->nr == SYS_sendmsg;
  struct msghdr header = {.msg_name = (void *)call->args[4], .msg_namelen = call->args[5], .msg_iovlen = 1};
  struct iovec buffer = {(void *)call->args[1], call->args[2]};
  Address address = {.storage = {0}};
  if (*socket_roots || !has_redirects() ||
      (has_header && read_job_memory(call, call->args[1], &header, sizeof header) < 0) || !header.msg_name ||
      header.msg_controllen > 0 || header.msg_namelen > sizeof address.local ||
      read_job_memory(call, (uintptr_t)header.msg_name, &address, header.msg_namelen) < 0 ||
      address.any.sa_family != AF_UNIX || !*address.local.sun_path)
    return CONTINUE_SYSCALL;
  SCOPED_TARGET(target);
  long result = resolve_path(call, AT_FDCWD, address.local.sun_path, LAST_FOLLOW, &target);
  if (!target.is_redirected || streq(target.path, address.local.sun_path)) return CONTINUE_SYSCALL;
  if (result == 0) result = read_message_data(call, &header, has_header ? NULL : &buffer, data, sizeof data);
  size_t size_bytes = result;
  int path_fd = result < 0 ? -1 : open_target(&target, O_PATH | O_NOFOLLOW, 0);
  if (path_fd < 0) return result < 0 ? result : -errno;
  snprintf(address.local.sun_path, sizeof address.local.sun_path, "%s", get_fd_path(path_fd).text);
  int fd = duplicate_socket(call, inode), flags = (int)call->args[has_header ? 2 : 3];
  if (fd < 0) result = -errno;
  else if (get_socket_family(fd, NULL) != AF_UNIX) result = -EAFNOSUPPORT;
  else if ((result = sendto(fd, data, size_bytes, flags | MSG_DONTWAIT | MSG_NOSIGNAL, &address.any,
                            sizeof address.local)) < 0)
    result = errno == EAGAIN && !(flags & MSG_DONTWAIT || fcntl(fd, F_GETFL) & O_NONBLOCK) ? DEFER_SYSCALL : -errno;
  close(path_fd);
  if (fd >= 0) close(fd);
  return result;
}

static long emulate_socket_call(const Notification *call) {
  SocketState state;
  ino_t inode = read_socket_state(call, &state);
  if (!get_sandbox_address()) state = (SocketState){0};
  switch (call->nr) {
  case SYS_bind:
  case SYS_connect: return state.kind == SOCKET_NETLINK ? 0 : emulate_on_duplicate(call, inode, &state);
  case SYS_getsockname:
  case SYS_getpeername: {
    long result = get_sandbox_address() ? emulate_get_name(call, &state) : CONTINUE_SYSCALL;
    return result == CONTINUE_SYSCALL ? emulate_unix_name(call, inode) : result;
  }
  case SYS_getsockopt: return state.flags & STATE_IPV6_ONLY ? report_ipv6_only(call) : CONTINUE_SYSCALL;
  case SYS_recvfrom:
  case SYS_recvmsg:
  case SYS_recvmmsg:
    /* The kernel queues a netlink response during the send, and musl reads it with MSG_DONTWAIT. */
    if (state.kind == SOCKET_NETLINK) poll_netlink_sockets();
    return trace_receive(call, &state);
  case SYS_listen:
    /* The kernel would bind the wildcard address, which connect() cannot distinguish from a host server. */
    if (state.kind == SOCKET_TCP && !state.local.format) emulate_on_duplicate(call, inode, &state);
    return CONTINUE_SYSCALL;
  default:
    if (state.kind == SOCKET_UDP) return emulate_on_duplicate(call, inode, &state);
    return call->nr == SYS_sendto || call->nr == SYS_sendmsg ? send_redirected_datagram(call, inode) : CONTINUE_SYSCALL;
  }
}

long handle_socket_call(const Notification *call) {
  if (call->nr == SYS_bind || call->nr == SYS_connect) report_address(call);
  if (call->nr != SYS_bind && !get_sandbox_address() && !*socket_roots && !has_redirects()) return CONTINUE_SYSCALL;
  return call->nr == SYS_socket ? create_socket(call) : run_deferrable_call(call, emulate_socket_call);
}
