/* Exposes only the loopback interface of the host's network namespace to a job. */
#pragma once
#include "state.h"

/* Returns a new socket that emulates NETLINK_ROUTE, or -1 with errno set. `flags` may have SOCK_NONBLOCK. */
int open_netlink_socket(int flags);

/* Responds to the pending requests of those sockets. A request raises SIGIO. */
void poll_netlink_sockets(void);

/* Emulates the ioctls from SIOCGIFNAME up, which read the configuration of any interface through any socket. */
long emulate_interface_ioctl(const Notification *call);
