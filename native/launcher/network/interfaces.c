/*
 * A real NETLINK_ROUTE socket would reveal the host's addresses, routes and neighbours. A job gets one end of a
 * SOCK_SEQPACKET pair instead, which ignores the destination address of a message, and the broker responds on the
 * other.
 */
#include "interfaces.h"
#include "loopback.h"
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <sys/ioctl.h>
#include <sys/random.h>

#define MAX_NETLINK_SOCKETS 64
#define MAX_REQUESTS_PER_POLL 16
#define LOOPBACK_NAME "lo"
#define LOOPBACK_FLAGS (IFF_UP | IFF_LOOPBACK | IFF_RUNNING | 0x10000 /* IFF_LOWER_UP */)

typedef struct {
  struct nlmsghdr header;
  union {
    struct ifinfomsg link;
    struct ifaddrmsg address;
    struct nlmsgerr error;
    char payload[256];
  };
} NetlinkMessage;

static int netlink_fds[MAX_NETLINK_SOCKETS], netlink_count;

int open_netlink_socket(int flags) {
  /*
   * Clients check that a response has a sockaddr_nl with port id 0. An abstract Unix address of that size satisfies
   * the check. Its last bytes make it unique.
   */
  struct sockaddr_nl address = {.nl_family = AF_UNIX};
  int fds[2];
  poll_netlink_sockets();
  if (netlink_count == MAX_NETLINK_SOCKETS) return errno = ENOBUFS, -1;
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0, fds)) return -1;
  if (getrandom(&address.nl_groups, sizeof address.nl_groups, 0) < 0 ||
      bind(fds[0], (struct sockaddr *)&address, sizeof address) || fcntl(fds[0], F_SETOWN, getpid()) ||
      fcntl(fds[0], F_SETFL, O_ASYNC | O_NONBLOCK))
    return close(fds[0]), close(fds[1]), -1;
  netlink_fds[netlink_count++] = fds[0];
  return fds[1];
}

static NetlinkMessage create_response(const NetlinkMessage *request, uint16_t type, size_t size_bytes) {
  uint16_t flags = request->header.nlmsg_flags & NLM_F_DUMP && type != NLMSG_ERROR ? NLM_F_MULTI : 0;
  return (NetlinkMessage){{NLMSG_LENGTH(size_bytes), type, flags, request->header.nlmsg_seq, NETLINK_PORT_ID},
                          .payload = {0}};
}

static void append_attribute(NetlinkMessage *message, uint16_t type, const void *data, size_t size_bytes) {
  char *end = (char *)message + message->header.nlmsg_len;
  memcpy(end, &(struct rtattr){RTA_LENGTH(size_bytes), type}, sizeof(struct rtattr));
  memcpy(end + sizeof(struct rtattr), data, size_bytes);
  message->header.nlmsg_len += RTA_SPACE(size_bytes);
}

static void send_response(int fd, const NetlinkMessage *message) {
  send(fd, message, message->header.nlmsg_len, MSG_NOSIGNAL);
}

static void send_link(int fd, const NetlinkMessage *request) {
  NetlinkMessage response = create_response(request, RTM_NEWLINK, sizeof response.link);
  response.link =
      (struct ifinfomsg){.ifi_type = ARPHRD_LOOPBACK, .ifi_index = LOOPBACK_INDEX, .ifi_flags = LOOPBACK_FLAGS};
  append_attribute(&response, IFLA_IFNAME, LOOPBACK_NAME, sizeof LOOPBACK_NAME);
  append_attribute(&response, IFLA_MTU, &(uint32_t){65536}, sizeof(uint32_t));
  append_attribute(&response, IFLA_TXQLEN, &(uint32_t){1000}, sizeof(uint32_t));
  append_attribute(&response, IFLA_OPERSTATE, &(uint8_t){0}, 1);
  append_attribute(&response, IFLA_ADDRESS, (char[6]){0}, 6);
  append_attribute(&response, IFLA_BROADCAST, (char[6]){0}, 6);
  send_response(fd, &response);
}

static void send_address(int fd, const NetlinkMessage *request, int family, const void *address, int prefix_length) {
  if (request->address.ifa_family != AF_UNSPEC && request->address.ifa_family != family) return;
  NetlinkMessage response = create_response(request, RTM_NEWADDR, sizeof response.address);
  uint8_t scope = address == &LINK_LOCAL_ADDRESS ? RT_SCOPE_LINK : RT_SCOPE_HOST;
  response.address = (struct ifaddrmsg){family, prefix_length, IFA_F_PERMANENT, scope, LOOPBACK_INDEX};
  append_attribute(&response, IFA_ADDRESS, address, family == AF_INET ? 4 : 16);
  if (family == AF_INET) append_attribute(&response, IFA_LOCAL, address, 4);
  if (family == AF_INET) append_attribute(&response, IFA_LABEL, LOOPBACK_NAME, sizeof LOOPBACK_NAME);
  send_response(fd, &response);
}

/* With AI_ADDRCONFIG, glibc omits a family whose only address is 127.0.0.1 or ::1. */
static void send_addresses(int fd, const NetlinkMessage *request) {
  send_address(fd, request, AF_INET, &(uint32_t){htonl(INADDR_LOOPBACK)}, 8);
  send_address(fd, request, AF_INET, &(uint32_t){htonl(get_sandbox_address())}, 32);
  send_address(fd, request, AF_INET6, &in6addr_loopback, 128);
  send_address(fd, request, AF_INET6, &LINK_LOCAL_ADDRESS, 64);
}

/* True if an RTM_GETLINK request of `size_bytes` has the index or the name of the loopback interface. */
static bool is_loopback_request(const NetlinkMessage *request, size_t size_bytes) {
  struct {
    struct rtattr header;
    char name[sizeof LOOPBACK_NAME];
  } attribute = {{RTA_LENGTH(sizeof LOOPBACK_NAME), IFLA_IFNAME}, LOOPBACK_NAME};
  return request->link.ifi_index == LOOPBACK_INDEX || memmem(request, size_bytes, &attribute, attribute.header.rta_len);
}

/* Every other dump, such as that of the routes, is empty. */
static void handle_netlink_request(int fd, const NetlinkMessage *request, size_t size_bytes) {
  uint16_t type = request->header.nlmsg_type, flags = request->header.nlmsg_flags;
  bool is_query = type >= RTM_BASE && type % 4 == RTM_GETLINK % 4, is_dump = is_query && flags & NLM_F_DUMP;
  int error = is_dump ? 0 : is_query ? EOPNOTSUPP : EPERM;
  if (type == RTM_GETLINK) error = is_dump || is_loopback_request(request, size_bytes) ? 0 : ENODEV;
  if (type == RTM_GETLINK && !error) send_link(fd, request);
  if (type == RTM_GETADDR && !error) send_addresses(fd, request);
  if (!is_dump && !error && !(flags & NLM_F_ACK)) return;
  NetlinkMessage response = is_dump ? create_response(request, NLMSG_DONE, sizeof(int))
                                    : create_response(request, NLMSG_ERROR, sizeof response.error);
  response.error = (struct nlmsgerr){-error, request->header};
  send_response(fd, &response);
}

/* Returns false if the job has closed its end. */
static bool serve_netlink_socket(int fd) {
  for (int request_count = 0; request_count < MAX_REQUESTS_PER_POLL; request_count++) {
    NetlinkMessage request = {.payload = {0}};
    ssize_t size_bytes = recv(fd, &request, sizeof request, 0);
    if (size_bytes <= 0) return size_bytes < 0 && errno == EAGAIN;
    handle_netlink_request(fd, &request, size_bytes);
  }
  raise(SIGIO);
  return true;
}

void poll_netlink_sockets(void) {
  for (int index = netlink_count; index-- > 0;) {
    if (serve_netlink_socket(netlink_fds[index])) continue;
    close(netlink_fds[index]);
    netlink_fds[index] = netlink_fds[--netlink_count];
  }
}

static long list_interface_addresses(const Notification *call) {
  struct ifconf config;
  struct ifreq entry = {.ifr_name = LOOPBACK_NAME};
  memcpy(&entry.ifr_addr, &(struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}},
         sizeof entry.ifr_addr);
  long result = read_job_memory(call, call->args[2], &config, sizeof config);
  if (result < 0) return result;
  config.ifc_len = !config.ifc_buf || config.ifc_len >= (int)sizeof entry ? sizeof entry : 0;
  if (config.ifc_buf) result = write_job_memory(call, (uintptr_t)config.ifc_buf, &entry, config.ifc_len);
  return result < 0 ? result : write_job_memory(call, call->args[2], &config, sizeof config);
}

/* The broker makes the call, since the job could change the name after the check. */
static long query_loopback_interface(const Notification *call, unsigned command) {
  struct ifreq request;
  long result = read_job_memory(call, call->args[2], &request, sizeof request);
  if (result < 0) return result;
  if (command == SIOCGIFNAME ? request.ifr_ifindex != LOOPBACK_INDEX : !streq(LOOPBACK_NAME, request.ifr_name))
    return -ENODEV;
  int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (fd < 0) return -errno;
  result = ioctl(fd, command, &request) ? -errno : write_job_memory(call, call->args[2], &request, sizeof request);
  close(fd);
  return result;
}

long emulate_interface_ioctl(const Notification *call) {
  unsigned command = call->args[1];
  switch (command) {
  case SIOCGIFCONF: return list_interface_addresses(call);
  case SIOCGIFNAME:
  case SIOCGIFINDEX:
  case SIOCGIFFLAGS:
  case SIOCGIFADDR:
  case SIOCGIFDSTADDR:
  case SIOCGIFBRDADDR:
  case SIOCGIFNETMASK:
  case SIOCGIFHWADDR:
  case SIOCGIFMETRIC:
  case SIOCGIFMTU:
  case SIOCGIFTXQLEN: return query_loopback_interface(call, command);
  /* These concern only the socket. The command is in a register, so the job cannot change it after the check. */
  default: return command < SIOCGIFNAME || command == SIOCOUTQNSD ? CONTINUE_SYSCALL : -ENODEV;
  }
}
