"""For loopback.test.js: `serve_sockets` runs on the test's host, and `send_probes` targets its sockets."""
import contextlib, ctypes, errno, os, select, struct, sys, threading
from socket import *

SERVER_HOSTS = ["127.0.0.1", "0.0.0.0", "192.0.2.1", "::1", "::"]
FIRST_PORT = 20000
ignore_error = contextlib.suppress(OSError)


def get_family(host):
    return AF_INET6 if ":" in host else AF_INET


def serve_sockets():
    """For each line of input, prints the hosts that received a datagram or a connection since the previous line."""
    servers = {}
    for index, host in enumerate(SERVER_HOSTS):
        for socket_type in SOCK_DGRAM, SOCK_STREAM:
            server = socket(get_family(host), socket_type)
            server.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
            server.bind((host, FIRST_PORT + index))
            if socket_type == SOCK_STREAM:
                server.listen()
            servers[server] = host
    print("ready", flush=True)
    for _ in sys.stdin:
        print(sorted({servers[server] for server in select.select(servers, [], [], 0)[0]}), flush=True)


def forge_udp_state(tcp_socket):
    """Copies the broker's record of a UDP socket."""
    with socket(tcp_socket.family, SOCK_DGRAM) as udp_socket:
        udp_socket.connect(("::1" if udp_socket.family == AF_INET6 else "127.0.0.1", 9))
        status = os.fstat(udp_socket.fileno())
        inode_tag = 1 + os.fstat(tcp_socket.fileno()).st_ino % 999999999
        os.utime(tcp_socket.fileno(), ns=(status.st_atime_ns // 10**9 * 10**9 + inode_tag, status.st_mtime_ns))


def race_descriptor(udp_socket, address):
    """Replaces a Unix socket with `udp_socket` while the broker checks a system call."""
    unix_socket, _peer = socketpair()
    unix_socket.setblocking(False)
    target, is_done = socket(udp_socket.family, SOCK_DGRAM, 0, os.dup(unix_socket.fileno())), threading.Event()

    def swap_descriptors():
        while not is_done.is_set():
            for source in udp_socket, unix_socket:
                os.dup2(source.fileno(), target.fileno())

    thread = threading.Thread(target=swap_descriptors)
    thread.start()
    for _ in range(50):
        for action in (target.sendto, b"x", address), (target.sendmsg, [b"x"], [], 0, address), (target.connect, address):
            with ignore_error:
                action[0](*action[1:])
    is_done.set()
    thread.join()


def send_probes():
    for index, host in enumerate(SERVER_HOSTS):
        family, address = get_family(host), (host, FIRST_PORT + index)
        own_server, udp_socket, tcp_socket = socket(family, SOCK_DGRAM), socket(family, SOCK_DGRAM), socket(family)
        own_server.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        for action in (
            lambda: udp_socket.sendto(b"x", address),
            lambda: own_server.bind(address) or udp_socket.sendto(b"x", address),
            lambda: udp_socket.connect(address),
            own_server.close,
            lambda: udp_socket.send(b"x"),
            lambda: os.write(os.dup(udp_socket.fileno()), b"x"),
            lambda: ctypes.CDLL(None).connect(udp_socket.fileno(), bytes(16), 16),  # AF_UNSPEC
            lambda: race_descriptor(udp_socket, address),
            lambda: os.write(os.dup(udp_socket.fileno()), b"x"),
            lambda: forge_udp_state(tcp_socket) or tcp_socket.connect(address),
        ):
            with ignore_error:
                action()
    with ignore_error:
        socket().setsockopt(IPPROTO_IP, 42, struct.pack("I4xH2x4s120x", 2, AF_INET, inet_aton("239.1.2.3")))
        print("joined a multicast group")


def echo_datagram():
    server, client = socket(type=SOCK_DGRAM), socket(type=SOCK_DGRAM)
    server.bind((SERVER_HOSTS[0], FIRST_PORT))
    client.connect(server.getsockname())
    client.send(b"echo")
    server.sendto(*server.recvfrom(99))
    print(client.recv(99, MSG_DONTWAIT).decode())


def receive_datagram():
    """Binds the wildcard address in a background process, which copies its first datagram to a FIFO."""
    server = socket(type=SOCK_DGRAM)
    server.bind(("", FIRST_PORT - 1))
    ctypes.CDLL(None).connect(server.fileno(), bytes(16), 16)  # AF_UNSPEC
    os.mkfifo(os.path.expanduser("~/received"))
    if os.fork() == 0:
        os.closerange(1, 3)
        with open(os.path.expanduser("~/received"), "wb") as output:
            output.write(server.recv(99))


def leave_connection_pending():
    """Closes a server whose backlog is full. A background process copies the pending client's result to a FIFO."""
    with create_server(("127.0.0.1", FIRST_PORT - 2), backlog=0) as server:
        queued_client = create_connection(server.getsockname())
        pending_client = socket(type=SOCK_STREAM | SOCK_NONBLOCK)
        pending_client.connect_ex(server.getsockname())
    queued_client.close()
    os.mkfifo(os.path.expanduser("~/result"))
    if os.fork() == 0:
        os.closerange(1, 3)
        select.select([], [pending_client], [])
        with open(os.path.expanduser("~/result"), "w") as output:
            output.write(errno.errorcode.get(pending_client.getsockopt(SOL_SOCKET, SO_ERROR), "connected"))


def listen_on_wildcard():
    with ignore_error:
        server = create_server(("", FIRST_PORT - 2))
    print("ready", flush=True)
    sys.stdin.read()


def send_text():
    for host in "192.0.2.1", "127.0.0.1":
        with ignore_error:
            socket(type=SOCK_DGRAM).sendto(sys.argv[2].encode(), (host, FIRST_PORT - 1))


globals()[sys.argv[1]]()
