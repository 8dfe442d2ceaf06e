/*
 * Fuzzes the addresses of bind(), connect() and the send calls, a socket's state, and netlink requests. This process is
 * the job. The system calls are mocks, which assert that the broker passes only the sandbox's own addresses, or
 * connects to a file in the socket root.
 */
#include "fixture.h"
#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#define SANDBOX_ADDRESS 0x7f400000
#define SOURCE_ADDRESS 0x7fc00000

static struct stat root_status;
static ino_t job_inode;

static uint32_t get_host(const struct sockaddr *address) {
  return ntohl(address->sa_family == AF_INET ? ((const struct sockaddr_in *)address)->sin_addr.s_addr
                                             : ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr32[3]);
}

static bool is_udp_socket(int fd) {
  int protocol = 0;
  getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol});
  return protocol == IPPROTO_UDP;
}

/* A job's UDP socket cannot send, so the broker may connect it to a source address, or disconnect it. */
static int assert_connect_allowed(int fd, const struct sockaddr *address) {
  if (address->sa_family == AF_UNIX) {
    const char *path = ((const struct sockaddr_un *)address)->sun_path;
    struct stat status;
    assert(!*path || (stat(path, &status) == 0 && status.st_dev == root_status.st_dev));
    return 0;
  }
  if (is_udp_socket(fd))
    assert(address->sa_family == AF_UNSPEC || get_host(address) == INADDR_LOOPBACK ||
           (get_host(address) & ~1U) == SOURCE_ADDRESS);
  else assert((get_host(address) & ~1U) == SANDBOX_ADDRESS);
  return 0;
}

static ssize_t assert_send_allowed(const struct sockaddr *address, size_t size) {
  assert(address->sa_family == AF_INET && (get_host(address) & ~1U) == SANDBOX_ADDRESS && size <= 0xffff);
  return (ssize_t)size;
}

/*
 * Mounts and Landlock limit the paths of bind(), so only the length of a Unix address is checked. The broker detects a
 * server by a failed bind() of a socket of its own, which may have any loopback address.
 */
static int assert_bind_allowed(int fd, const struct sockaddr *address, socklen_t size) {
  assert(size <= sizeof(struct sockaddr_un));
  if (address->sa_family == AF_UNIX) return 0;
  bool is_sandbox_address = (get_host(address) & ~1U) == SANDBOX_ADDRESS;
  struct stat status;
  assert(fstat(fd, &status) == 0);
  bool is_job_socket = status.st_ino == job_inode;
  assert(is_job_socket ? is_sandbox_address : get_host(address) >> 24 == IN_LOOPBACKNET);
  errno = EADDRINUSE;
  return is_sandbox_address && !is_job_socket ? -1 : 0;
}

#define bind(fd, address, size) assert_bind_allowed(fd, address, size)
#define fchdir(fd) ((fd) < 0)
#define connect(fd, address, size) assert_connect_allowed(fd, address)
#define sendto(fd, data, size, flags, address, address_size) ((void)(data), assert_send_allowed(address, size))
#include "../../native/launcher/broker-sockets.c"
#include "../../native/launcher/network/datagrams.c"
#include "../../native/launcher/network/interfaces.c"
#include "../../native/launcher/network/loopback.c"

static int test_fds[6], netlink_fd;

bool is_notification_valid(const Notification *call) { return call != NULL; }

long query_daemon(const Notification *call, Query query, int content_fd, Response *response) {
  assert(call && streq(query.operation, "connect") && content_fd >= 0 && response);
  return -EACCES;
}

void report_operation(const char *operation, long flags, const char *state, const char *path) {
  assert(*operation && flags >= 0 && state && strlen(path) < PATH_MAX);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  static char *roots[2], *ports[] = {"5432", "40000", NULL};
  roots[0] = strdup(enter_temporary_directory());
  assert(stat(".", &root_status) == 0 && mknod("s", S_IFSOCK | 0600, 0) == 0);
  assert(symlink("/usr", "u") == 0 && symlink("s", "t") == 0 && symlink("l", "l") == 0);
  socket_roots = roots;
  gateway_ports = ports;
  sandbox_address = SANDBOX_ADDRESS;
  test_fds[0] = open(".", O_RDONLY);
  test_fds[1] = socket(AF_UNIX, SOCK_STREAM, 0);
  test_fds[2] = socket(AF_INET, SOCK_STREAM, 0);
  test_fds[3] = socket(AF_INET6, SOCK_STREAM, 0);
  test_fds[4] = socket(AF_INET, SOCK_DGRAM, 0);
  test_fds[5] = socket(AF_INET6, SOCK_DGRAM, 0);
  signal(SIGIO, SIG_IGN);
  assert((netlink_fd = open_netlink_socket(SOCK_NONBLOCK)) >= 0);
  return 0;
}

/* Every request gets well-formed responses, or none. */
static void send_netlink_request(const uint8_t *data, size_t size) {
  NetlinkMessage response;
  assert(write(netlink_fd, data, size) == (ssize_t)size);
  poll_netlink_sockets();
  for (ssize_t length; (length = read(netlink_fd, &response, sizeof response)) > 0;)
    assert(response.header.nlmsg_len == length && response.header.nlmsg_pid == NETLINK_PORT_ID);
}

/* The input is a descriptor's index, a call's index, the socket's state, and an address or a netlink request. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static const long call_numbers[] = {SYS_bind,   SYS_connect, SYS_sendto, SYS_sendmsg,     SYS_sendmmsg,
                                      SYS_writev, SYS_listen,  SYS_ioctl,  SYS_getsockname, SYS_getpeername};
  SocketState state;
  size_t header_size = 2 + sizeof state;
  if (size <= header_size) return -1;
  memcpy(&state, data + 2, sizeof state);
  int fd = test_fds[data[0] % 6];
  socklen_t length = size - header_size;
  if (data[1] >= 10) return send_netlink_request(data + header_size, length), 0;

  /* The broker writes to some of these system call arguments. */
  char buffer[256] = {0};
  memcpy(buffer, data + header_size, length = MIN(length, sizeof buffer));
  struct iovec iovecs[] = {{buffer, length}, {buffer, state.peer.host}};
  struct mmsghdr message = {{buffer, length, iovecs, 1 + data[0] / 128, NULL, 0, 0}, 0};
  unsigned long long args[6] = {fd, (uintptr_t)buffer, length, 0, (uintptr_t)buffer, length};
  Notification call = {.pid = getpid(), .nr = call_numbers[data[1]], .args = args};
  if (call.nr == SYS_sendmsg || call.nr == SYS_sendmmsg)
    args[1] = (uintptr_t)&message, args[2] = call.nr == SYS_sendmmsg;
  if (call.nr == SYS_writev) args[1] = (uintptr_t)iovecs, args[2] = 2;
  if (call.nr == SYS_getsockname || call.nr == SYS_getpeername) args[2] = (uintptr_t)&length;
  /* SIOCGIFCONF would write through a pointer from the input. */
  if (call.nr == SYS_ioctl) args[1] = 0x8900 | data[0], args[2] = (uintptr_t)buffer;
  if (call.nr == SYS_ioctl) return args[1] == SIOCGIFCONF ? -1 : (emulate_interface_ioctl(&call), 0);
  write_socket_state(&call, fd, &state);
  job_inode = read_socket_state(&call, &state);
  handle_socket_call(&call);
  return 0;
}
