"""Cases for loopback.test.js. The argument names a function, whose output must be the same on the host and in a job."""
import ctypes, errno, fcntl, os, select, signal, struct, sys, tempfile
from socket import *


def get_error_name(action, *args):
    try:
        action(*args)
    except OSError as error:
        return errno.errorcode.get(error.errno, error.errno)


def bind_udp(host, family=AF_INET, port=0):
    udp_socket = socket(family, SOCK_DGRAM)
    udp_socket.bind((host, port))
    return udp_socket


def send_datagrams():
    server, client = bind_udp("127.0.0.1"), socket(type=SOCK_DGRAM)
    address = server.getsockname()
    client.sendto(b"sendto", address)
    data, source = server.recvfrom(99)
    print(address[0], data, source == ("127.0.0.1", client.getsockname()[1]), client.getsockname()[0])
    client.sendmsg([b"send", b"", b"msg"], [], 0, address)
    client.dup().sendto(b"", address)
    print(server.recv(99), server.recv(99), get_error_name(client.send, b"x"))
    print(client.sendto(bytes(65507), address), len(server.recv(70000)))
    print([get_error_name(client.sendto, bytes(size), address) for size in (65508, 70000)])

    client.connect(address)
    print(client.getpeername() == address, client.getsockname()[0])
    client.send(b"send")
    os.write(client.fileno(), b"write")
    os.writev(client.fileno(), [b"write", b"v"])
    print([server.recv(99) for _ in range(3)])
    bind_udp("127.0.0.1").sendto(b"from another port", source)
    server.sendto(b"reply", source)
    print(select.select([client], [], [])[0] == [client], client.recv(99))

    buffer = ctypes.create_string_buffer(b"sendmmsg")
    iovec = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(buffer), 8))
    messages = ctypes.create_string_buffer(struct.pack("PIPNPNi4xI4x", 0, 0, ctypes.addressof(iovec), 1, 0, 0, 0, 0) * 2)
    print(ctypes.CDLL(None).sendmmsg(client.fileno(), messages, 2, 0), messages.raw[56], server.recv(99), server.recv(99))

    server.close()
    print(get_error_name(lambda: (client.send(b"x"), client.recv(1))))
    bind_udp("127.0.0.1", port=address[1])

    for server_host, client_host in ("::1", "::1"), ("::", "::1"), ("::", "::ffff:127.0.0.1"):
        server, client = bind_udp(server_host, AF_INET6), socket(AF_INET6, SOCK_DGRAM)
        client.connect((client_host, server.getsockname()[1]))
        client.send(b"echo")
        data, source = server.recvfrom(99)
        server.sendto(data, source)
        print(server.getsockname()[0], client.getsockname()[0], client.getpeername()[0], source[0])
        print(client.recvmsg(99)[::3] == (data, client.getpeername()))

    client = socket(AF_INET6, SOCK_DGRAM)
    for host in "::ffff:127.0.0.1", "::1":
        client.sendto(b"x", (host, server.getsockname()[1]))
    names = [ctypes.create_string_buffer(28) for _ in range(2)]
    headers = [struct.pack("PIPNPNi4xI4x", ctypes.addressof(name), 28, 0, 0, 0, 0, 0, 0) for name in names]
    print(ctypes.CDLL(None).recvmmsg(server.fileno(), ctypes.create_string_buffer(b"".join(headers)), 2, 0, None))
    print([inet_ntop(AF_INET6, name.raw[8:24]) for name in names])

    signal.signal(signal.SIGALRM, lambda *_: client.sendto(b"after a signal", ("::1", server.getsockname()[1])))
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    print(server.recvfrom(99)[1][0])


def reuse_client_port():
    with socket(type=SOCK_DGRAM) as client:
        client.connect(("127.0.0.1", 9))
        port = client.getsockname()[1]
    bind_udp("127.0.0.1", port=port)


def read_netlink_response():
    """Reads with MSG_DONTWAIT immediately after the request, as musl's getifaddrs() does."""
    request = struct.pack("IHHII4x", 20, 18, 0x301, 1, 0)  # A dump of RTM_GETLINK
    for _ in range(50):
        netlink_socket = socket(AF_NETLINK, SOCK_RAW)
        netlink_socket.send(request)
        netlink_socket.recv(8192, MSG_DONTWAIT)


def bind_both_families():
    for ipv4_host, ipv6_host in ("127.0.0.1", "::1"), ("0.0.0.0", "::"):
        ipv4_server = create_server((ipv4_host, 0))
        port = ipv4_server.getsockname()[1]
        ipv6_server = create_server((ipv6_host, port), family=AF_INET6)
        print(ipv6_server.getsockopt(IPPROTO_IPV6, IPV6_V6ONLY))
        for server, host in (ipv4_server, "127.0.0.1"), (ipv6_server, "::1"):
            client = create_connection((host, port))
            connection = server.accept()[0]
            print(server.getsockname()[0], client.getsockname()[0], client.getpeername()[:2] == (host, port))
            print(connection.getsockname() == client.getpeername(), connection.getpeername() == client.getsockname())
        ipv4_server.close()
        print(get_error_name(create_connection, ("127.0.0.1", port)), get_error_name(ipv6_server.getpeername))
    server = create_server(("::", 0), family=AF_INET6, dualstack_ipv6=True)
    port = server.getsockname()[1]
    print([create_connection((host, port)).getpeername()[0] for host in ("127.0.0.1", "::1")])
    print(get_error_name(create_server, ("127.0.0.1", port)), get_error_name(socket().bind, ("192.0.2.99", 0)))
    server = socket()
    server.listen()
    print(server.getsockname()[0], create_connection(("127.0.0.1", server.getsockname()[1])).getpeername()[0])


def check_unix_socket_names():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        server, client = create_server(path := directory + "/s", family=AF_UNIX), socket(AF_UNIX)
        client.connect(path)
        print(server.getsockname() == path, client.getpeername() == path, server.accept()[0].getsockname() == path)


def resolve_names():
    for name in "localhost", "ip6-localhost", "app.test", "::1", "127.0.0.1", gethostname():
        results = getaddrinfo(name, 80, type=SOCK_STREAM, flags=AI_ADDRCONFIG | AI_CANONNAME)
        print(name, [(result[3], result[4][0]) for result in results])
    print([gethostbyaddr(address)[:2] for address in ("127.0.0.1", "127.0.1.1", "::1")], getfqdn())


def resolve_each_family():
    print([getaddrinfo("localhost", 80, family, flags=AI_ADDRCONFIG)[0][4] for family in (AF_INET, AF_INET6)])


def list_interfaces():
    def get_address(name):
        return inet_ntoa(fcntl.ioctl(socket(type=SOCK_DGRAM), 0x8915, struct.pack("40s", name))[20:24])  # SIOCGIFADDR

    buffer = ctypes.create_string_buffer(400)
    interface_list = fcntl.ioctl(socket(), 0x8912, struct.pack("iP", 400, ctypes.addressof(buffer)))  # SIOCGIFCONF
    names = {buffer.raw[offset:].split(b"\0")[0] for offset in range(0, struct.unpack("iP", interface_list)[0], 40)}
    print([name for _, name in if_nameindex()], sorted(names), if_nametoindex("lo"), if_indextoname(1))
    print(get_address(b"lo"), get_error_name(get_address, b"private0"))


globals()[sys.argv[1]]()
