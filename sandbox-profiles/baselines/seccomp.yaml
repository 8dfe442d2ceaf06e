# The system calls of every Linux job, compiled by libseccomp for x86-64 and arm64.
# A call through any other ABI kills the process.
# A condition matches if (argument & mask) equals the value. Argument indexes start at 0.

# A call that is not in `allow`, `reported` or `refuse` fails with ENOSYS, so that libc falls back to an older call. This
# applies to keyrings, bpf, io_uring, userfaultfd, perf_event_open, and clone3, whose flags a filter cannot read.
allow:
  - syscalls: [read, write, readv, writev, pread64, pwrite64, preadv, pwritev, preadv2, pwritev2, lseek, close,
      close_range, dup, dup2, dup3, fcntl, ioctl, flock, pipe, pipe2, sendfile, splice, tee, copy_file_range]
    reason: input and output on descriptors that the job already has
  - syscalls: [open, openat, openat2, creat, access, faccessat, faccessat2, stat, lstat, fstat, newfstatat, statx,
      statfs, fstatfs, getdents, getdents64, readlink, readlinkat, getcwd, chdir, fchdir, umask]
    reason: path lookup and opening files; the backend restricts the accessible paths
  - syscalls: [mkdir, mkdirat, rmdir, unlink, unlinkat, rename, renameat, renameat2, link, linkat, symlink, symlinkat,
      mknod, mknodat, truncate, ftruncate, fallocate, chmod, fchmod, fchmodat, chown, fchown, lchown, fchownat, utime,
      utimes, utimensat, futimesat]
    reason: modifying files that the backend grants; mknod creates FIFOs, and cannot create devices without CAP_MKNOD
  - syscalls: [getxattr, lgetxattr, fgetxattr, listxattr, llistxattr, flistxattr, setxattr, lsetxattr, fsetxattr,
      removexattr, lremovexattr, fremovexattr]
    reason: cp -a, tar, ls and Python's shutil handle extended attributes
  - syscalls: [fsync, fdatasync, sync, syncfs, sync_file_range, fadvise64, readahead]
    reason: git and databases flush and prefetch
  - syscalls: [io_setup, io_destroy, io_submit, io_cancel, io_getevents]
    reason: MySQL and nginx use asynchronous disk reads
  - syscalls: [inotify_init, inotify_init1, inotify_add_watch, inotify_rm_watch]
    reason: development servers and test runners watch files
  - syscalls: [brk, mmap, munmap, mremap, mprotect, madvise, mincore, msync, mlock, mlock2, munlock, mlockall,
      munlockall, membarrier, memfd_create, pkey_alloc, pkey_free, pkey_mprotect]
    reason: allocators and just-in-time compilers
  - syscalls: [get_mempolicy, set_mempolicy, mbind]
    reason: OpenBLAS and .NET set their memory policy on NUMA hosts
  - syscalls: [fork, vfork, execve, execveat, exit, exit_group, wait4, waitid, set_tid_address, set_robust_list, rseq,
      futex, arch_prctl, prctl, restart_syscall]
    reason: processes and threads
  - syscalls: [clone]
    when: [{ argument: 0, mask: 0x7e020000, equals: 0 }]
    reason: processes and threads, with no new namespace of any kind
  - syscalls: [getpid, getppid, gettid, getpgid, getpgrp, setpgid, getsid, setsid]
    reason: job control in shells
  - syscalls: [getuid, geteuid, getgid, getegid, getresuid, getresgid, getgroups, setuid, setgid, setreuid, setregid,
      setresuid, setresgid, setgroups, setfsuid, setfsgid, capget, capset]
    reason: make and posix_spawn reset their ids; with no capabilities, a process cannot switch to another id
  - syscalls: [kill, tkill, tgkill, rt_sigaction, rt_sigprocmask, rt_sigreturn, rt_sigpending, rt_sigsuspend,
      rt_sigtimedwait, rt_sigqueueinfo, rt_tgsigqueueinfo, sigaltstack, signalfd, signalfd4, pause, pidfd_open,
      pidfd_send_signal]
    reason: signals; the backend restricts them to the sandbox's processes
  - syscalls: [ptrace, process_vm_readv]
    reason: debuggers, LeakSanitizer and the broker; the backend restricts them to the sandbox's processes
  - syscalls: [personality]
    when: [{ argument: 0, mask: 0xfffbfff7, equals: 0 }]
    reason: gdb and sanitizers disable address randomisation; setarch sets PER_LINUX32
  - syscalls: [personality]
    when: [{ argument: 0, mask: 0xffffffff, equals: 0xffffffff }]
    reason: this argument only reads the current personality
  - syscalls: [poll, ppoll, select, pselect6, epoll_create, epoll_create1, epoll_ctl, epoll_wait, epoll_pwait,
      epoll_pwait2, eventfd, eventfd2]
    reason: event loops
  - syscalls: [time, times, gettimeofday, clock_gettime, clock_getres, nanosleep, clock_nanosleep, alarm, getitimer,
      setitimer, timer_create, timer_delete, timer_gettime, timer_settime, timer_getoverrun, timerfd_create,
      timerfd_gettime, timerfd_settime]
    reason: reading clocks and setting timers
  - syscalls: [sched_yield, sched_getaffinity, sched_setaffinity, sched_getparam, sched_setparam, sched_getscheduler,
      sched_setscheduler, sched_getattr, sched_setattr, sched_get_priority_max, sched_get_priority_min,
      sched_rr_get_interval, getpriority, setpriority, ioprio_get, ioprio_set, getcpu]
    reason: thread pools read the CPU count and set their affinity; nice lowers a priority
  - syscalls: [getrlimit, setrlimit, prlimit64, getrusage, sysinfo, uname, getrandom]
    reason: runtimes query limits and system information; hard limits cannot be raised
  - syscalls: [shmget, shmat, shmdt, shmctl, semget, semop, semtimedop, semctl, msgget, msgsnd, msgrcv, msgctl, mq_open,
      mq_unlink, mq_timedsend, mq_timedreceive, mq_notify, mq_getsetattr]
    reason: PostgreSQL and fakeroot use System V IPC, which the backend isolates from the host
  - syscalls: [socket, socketpair]
    when: [{ argument: 0, equals: 1 }]
    reason: Unix sockets; asyncio and libuv wake their event loops through a socket pair
  - syscalls: [socket]
    when: [{ argument: 0, equals: 2 }]
    reason: IPv4, inside the sandbox's network. Address families such as AF_VSOCK would bypass network isolation
  - syscalls: [socket]
    when: [{ argument: 0, equals: 10 }]
    reason: IPv6, inside the sandbox's network
  - syscalls: [socket]
    when: [{ argument: 0, equals: 16 }, { argument: 2, equals: 0 }]
    reason: getaddrinfo lists interfaces through NETLINK_ROUTE
  - syscalls: [socket]
    when: &netfilter [{ argument: 0, equals: 16 }, { argument: 2, equals: 12 }]
    reason: see launcherOnly
  - syscalls: [bind, listen, accept, accept4, connect, shutdown, getsockname, getpeername, getsockopt, setsockopt,
      sendto, recvfrom, sendmsg, recvmsg, sendmmsg, recvmmsg]
    reason: operations on the allowed socket types
  - syscalls: [seccomp, landlock_create_ruleset, landlock_add_rule, landlock_restrict_self]
    reason: the launcher confines itself further, and a job may add a filter
  - syscalls: [process_vm_writev, pidfd_getfd]
    reason: see launcherOnly

# The broker fails these calls with EPERM, and a failed job's result names them with their reason. In a process that has
# no broker, the kernel fails them with ENOSYS.
reported:
  - syscalls: [unshare, setns]
    reason: &namespaces a job cannot create or enter a namespace. Disable the program's own sandbox, if it has one
  # CLONE_NEWNS, then CLONE_NEWUSER.
  - { syscalls: [clone], when: [{ argument: 0, mask: 0x20000, equals: 0x20000 }], reason: *namespaces }
  - { syscalls: [clone], when: [{ argument: 0, mask: 0x10000000, equals: 0x10000000 }], reason: *namespaces }
  - syscalls: [mount, umount2, pivot_root, chroot, fsopen]
    reason: a job cannot change its mounts or its root directory
  - syscalls: [clock_settime, settimeofday, sethostname, setdomainname, syslog]
    reason: the call needs a capability, and a job has none

# These calls fail with EPERM, even if `allow` lists them.
refuse:
  - syscalls: [adjtimex, clock_adjtime, reboot, kexec_load, kexec_file_load, init_module, finit_module, delete_module,
      swapon, swapoff, acct, vhangup, iopl, ioperm, quotactl, open_by_handle_at, fsmount, fspick, move_mount,
      mount_setattr]
    reason: these calls need a capability, and the kernel returns EPERM to an unprivileged process
  - syscalls: [ioctl]
    when: [{ argument: 1, mask: 0xffffffff, equals: 0x5412 }]
    reason: TIOCSTI injects input into a terminal
  - syscalls: [ioctl]
    when: [{ argument: 1, mask: 0xffffffff, equals: 0x541c }]
    reason: TIOCLINUX injects input into a virtual console

# These calls also fail with EPERM if the job's files are owned by root on the host.
refuseForRoot:
  - syscalls: [chmod, fchmod, creat, mknod]
    when: [{ argument: 1, mask: 0o4000, equals: 0o4000 }]
    reason: &setuid a setuid file would give root privileges to any user of the host
  - syscalls: [fchmodat, mknodat]
    when: [{ argument: 2, mask: 0o4000, equals: 0o4000 }]
    reason: *setuid
  - syscalls: [open]
    when: [{ argument: 2, mask: 0o4000, equals: 0o4000 }]
    reason: *setuid
  - syscalls: [openat]
    when: [{ argument: 3, mask: 0o4000, equals: 0o4000 }]
    reason: *setuid

# These calls are allowed only for the launcher. In a job they fail with ENOSYS.
launcherOnly:
  - syscalls: [openat2]
    reason: its flags and mode are in memory, where a filter cannot read them
  - syscalls: [process_vm_writev, pidfd_getfd]
    reason: the broker writes results into a job's memory, and duplicates its sockets and directories
  - syscalls: [landlock_create_ruleset, landlock_add_rule, landlock_restrict_self]
    reason: the broker performs a job's file system calls, so a ruleset that the job installs would not apply to them
  - syscalls: [socket]
    when: *netfilter
    reason: the daemon uses this netfilter socket to redirect every port of an allowed host to the gateway
  - syscalls: [seccomp]
    when: [{ argument: 1, mask: 8, equals: 8 }]
    reason: a job that killed its supervisor could use its own seccomp listener to respond to notifications

# Rules for jobs alone. A call goes to the broker, which checks it or makes it for the job; or fails with the error given;
# or does nothing and succeeds. A rule applies if any entry of `where` does:
#   always
#   fileRules      the policy grants a path, or the request has `explain`
#   readOnlyRules  the policy has a `protect` entry that is not built in
#   hostFiles      firejail and landlock, which leave the host's files visible and restrict them with Landlock
#   noNamespaces   landlock
#   noTruncate     hostFiles, on a kernel before Landlock ABI 3
#   noUnixSockets  a kernel before Landlock ABI 9
job:
  - syscalls: [creat, mkdir, mkdirat, mknod, mknodat, symlink, symlinkat, link, linkat, unlink, unlinkat, rmdir, rename,
      renameat, renameat2, truncate, chmod, fchmodat, chown, fchown, lchown, fchownat]
    where: [always]
    answer: broker
    reason: &changes the broker checks every change to a path against the file rules, and reports a refused one
  - { syscalls: [utimensat], when: [{ argument: 1, differs: true, equals: 0 }], where: [always], answer: broker, reason: *changes }
  # O_WRONLY, O_RDWR, O_CREAT or O_TRUNC, without O_PATH, which gives no access to the content.
  - { syscalls: [open], when: [{ argument: 1, mask: 0o10000001, equals: 0o1 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [open], when: [{ argument: 1, mask: 0o10000002, equals: 0o2 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [open], when: [{ argument: 1, mask: 0o10000100, equals: 0o100 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [open], when: [{ argument: 1, mask: 0o10001000, equals: 0o1000 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [openat], when: [{ argument: 2, mask: 0o10000001, equals: 0o1 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [openat], when: [{ argument: 2, mask: 0o10000002, equals: 0o2 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [openat], when: [{ argument: 2, mask: 0o10000100, equals: 0o100 }], where: [always], answer: broker, reason: *changes }
  - { syscalls: [openat], when: [{ argument: 2, mask: 0o10001000, equals: 0o1000 }], where: [always], answer: broker, reason: *changes }
  - syscalls: [open, openat]
    where: [fileRules, hostFiles]
    answer: broker
    reason: the broker opens every file, since a job can change a path after a check. A directory may be redirected or imported
  - syscalls: [stat, lstat, fstat, newfstatat, statx, access, faccessat, faccessat2, readlink, readlinkat, getxattr,
      lgetxattr, listxattr, llistxattr, inotify_add_watch, chdir, execve, execveat, getdents64]
    where: [fileRules]
    answer: broker
    reason: the broker reports a hidden file as absent, and a file that is held in quarantine as present
  - syscalls: [stat, lstat, access, faccessat, faccessat2, readlink, readlinkat, getxattr, lgetxattr, listxattr, llistxattr,
      statfs, inotify_add_watch, chdir, getcwd, getsockname, getpeername, execve, execveat]
    where: [hostFiles]
    answer: broker
    reason: &redirects the broker redirects paths such as /tmp, in place of bind mounts
  # With AT_EMPTY_PATH these operate on a descriptor.
  - { syscalls: [newfstatat], when: [{ argument: 3, mask: 0x1000, equals: 0 }], where: [hostFiles], answer: broker, reason: *redirects }
  - { syscalls: [statx], when: [{ argument: 2, mask: 0x1000, equals: 0 }], where: [hostFiles], answer: broker, reason: *redirects }
  - syscalls: [getdents]
    where: [fileRules]
    answer: ENOSYS
    reason: the broker does not filter its listings, and C libraries use getdents64
  - syscalls: [fchmod, setxattr, lsetxattr, fsetxattr, removexattr, lremovexattr, fremovexattr]
    where: [fileRules]
    answer: broker
    reason: a mode or an ACL can make a protected file executable
  - syscalls: [fallocate]
    where: [fileRules]
    answer: broker
    reason: one call could fill the host's disk before the next measurement
  - syscalls: [bind, connect]
    where: [always]
    answer: broker
    reason: the broker reports addresses, and enforces the rules for them where no namespace or Landlock right does
  - syscalls: [prctl]
    when: [{ argument: 0, mask: 0xffffffff, equals: 4 }, { argument: 1, equals: 0 }]
    where: [always]
    answer: success
    reason: the broker could not read the paths of an undumpable process, such as ssh-agent
  - syscalls: [utime, utimes, futimesat]
    where: [always]
    answer: ENOSYS
    reason: the broker does not emulate them, and C libraries use utimensat
  - syscalls: [utimensat]
    where: [readOnlyRules]
    answer: broker
    reason: a descriptor that is open for reading can change a file's times
  - syscalls: [fchmod, utimensat]
    where: [hostFiles]
    answer: broker
    reason: Landlock would let a job change the mode and the times of any file that its user owns
  - syscalls: [setxattr, lsetxattr, fsetxattr, removexattr, lremovexattr, fremovexattr]
    where: [hostFiles]
    answer: broker
    reason: Landlock would let a job change the attributes and ACLs of any file that its user owns
  - syscalls: [ioctl]
    when: [{ argument: 1, mask: 0xffffffff, equals: 0x5441 }]
    where: [noNamespaces]
    answer: broker
    reason: TIOCGPTPEER opens a terminal in the host's /dev/pts, which only the broker may do
  - syscalls: [ioctl]
    when: [{ argument: 1, mask: 0xff00, equals: 0x6600 }]
    where: [hostFiles]
    answer: ENOTTY
    reason: &attributes file-system-specific ioctls change flags, verity and snapshots through a file opened for reading
  - { syscalls: [ioctl], when: [{ argument: 1, mask: 0xff00, equals: 0x5800 }], where: [hostFiles], answer: ENOTTY, reason: *attributes }
  - { syscalls: [ioctl], when: [{ argument: 1, mask: 0xff00, equals: 0x7200 }], where: [hostFiles], answer: ENOTTY, reason: *attributes }
  - { syscalls: [ioctl], when: [{ argument: 1, mask: 0xff00, equals: 0x7600 }], where: [hostFiles], answer: ENOTTY, reason: *attributes }
  - { syscalls: [ioctl], when: [{ argument: 1, mask: 0xff00, equals: 0x9400 }], where: [hostFiles], answer: ENOTTY, reason: *attributes }
  - { syscalls: [ioctl], when: [{ argument: 1, mask: 0xff00, equals: 0xf500 }], where: [hostFiles], answer: ENOTTY, reason: *attributes }
  - syscalls: [clone, fork, vfork]
    where: [hostFiles]
    answer: broker
    reason: with no user namespace, RLIMIT_NPROC would count the user's other processes
  - syscalls: [rt_sigaction]
    when: [{ argument: 0, equals: 17 }, { argument: 1, differs: true, equals: 0 }]
    where: [always]
    answer: broker
    reason: a shell's SIGCHLD handler must not fail a call that waits for the broker
  - syscalls: [open]
    when: [{ argument: 1, mask: 3, equals: 3 }]
    where: [hostFiles]
    answer: EACCES
    reason: &ioctlOnly access mode 3 requests neither read nor write access, so Landlock allows it, and the descriptor then permits device ioctls
  - { syscalls: [openat], when: [{ argument: 2, mask: 3, equals: 3 }], where: [hostFiles], answer: EACCES, reason: *ioctlOnly }
  - syscalls: [truncate]
    where: [noTruncate]
    answer: EPERM
    reason: &truncate a job could truncate any file that its user can write
  - syscalls: [open]
    when: [{ argument: 1, mask: 0o1003, equals: 0o1000 }]
    where: [noTruncate]
    answer: EPERM
    reason: *truncate
  - { syscalls: [openat], when: [{ argument: 2, mask: 0o1003, equals: 0o1000 }], where: [noTruncate], answer: EPERM, reason: *truncate }
  - syscalls: [socket]
    where: [noNamespaces, noUnixSockets]
    answer: broker
    reason: the broker keeps a duplicate of the socket, with which it calls bind or connect
  - syscalls: [socketpair]
    when: [{ argument: 1, mask: 0xe, equals: 2 }]
    where: [noUnixSockets]
    answer: EACCES
    reason: a datagram can be sent to any host socket
  - syscalls: [sendto, sendmmsg]
    when: [{ argument: 3, mask: 0x20000000, equals: 0x20000000 }]
    where: [noNamespaces]
    answer: EOPNOTSUPP
    reason: &fastopen MSG_FASTOPEN connects without a connect call
  - syscalls: [sendmsg]
    when: [{ argument: 2, mask: 0x20000000, equals: 0x20000000 }]
    where: [noNamespaces]
    answer: EOPNOTSUPP
    reason: *fastopen
  - syscalls: [setsockopt]
    when: [{ argument: 1, mask: 0xffffffff, equals: 6 }, { argument: 2, mask: 0xffffffff, equals: 30 }]
    where: [noNamespaces]
    answer: EOPNOTSUPP
    reason: TCP_FASTOPEN_CONNECT defers the connection to the first write, when a host server may have the port
  - syscalls: [sendmsg, sendmmsg]
    where: [noNamespaces]
    answer: broker
    reason: &datagrams a job's UDP sockets cannot send, so the broker sends each datagram
  - { syscalls: [sendto], when: [{ argument: 4, differs: true, equals: 0 }], where: [noNamespaces], answer: broker, reason: *datagrams }
  # The broker gives datagram and netlink sockets the descriptors 832 to 895, so that other calls are not slowed.
  - { syscalls: [sendto, write, writev], when: [&datagramFd { argument: 0, mask: 0xffffffc0, equals: 832 }], where: [noNamespaces], answer: broker, reason: *datagrams }
  - syscalls: [recvfrom, recvmsg, recvmmsg]
    when: [*datagramFd]
    where: [noNamespaces]
    answer: broker
    reason: the broker converts a sender's address, and first responds to a netlink request
  - syscalls: [getsockopt, setsockopt]
    when: [{ argument: 1, mask: 0xffffffff, equals: 17 }]
    where: [noNamespaces]
    answer: EOPNOTSUPP
    reason: the broker does not emulate UDP_CORK or UDP_SEGMENT
  # IP_ADD_MEMBERSHIP and IP_ADD_SOURCE_MEMBERSHIP; IPV6_JOIN_GROUP; MCAST_JOIN_GROUP and MCAST_JOIN_SOURCE_GROUP.
  - syscalls: [setsockopt]
    when: [&ipLevel { argument: 1, mask: 0xffffffff, equals: 0 }, { argument: 2, mask: 0xfffffffb, equals: 35 }]
    where: [noNamespaces]
    answer: ENODEV
    reason: &multicast joining a multicast group sends its address to the host's network
  - syscalls: [setsockopt]
    when: [&ipv6Level { argument: 1, mask: 0xffffffff, equals: 41 }, { argument: 2, mask: 0xffffffff, equals: 20 }]
    where: [noNamespaces]
    answer: ENODEV
    reason: *multicast
  - { syscalls: [setsockopt], when: [*ipLevel, &joinGroup { argument: 2, mask: 0xfffffffb, equals: 42 }], where: [noNamespaces], answer: ENODEV, reason: *multicast }
  - { syscalls: [setsockopt], when: [*ipv6Level, *joinGroup], where: [noNamespaces], answer: ENODEV, reason: *multicast }
  - syscalls: [listen]
    where: [noNamespaces]
    answer: broker
    reason: &loopback the broker maps a job's loopback addresses to those of its sandbox, and back
  # IPV6_V6ONLY
  - { syscalls: [getsockopt], when: [*ipv6Level, { argument: 2, mask: 0xffffffff, equals: 26 }], where: [noNamespaces], answer: broker, reason: *loopback }
  - syscalls: [ioctl]
    when: [{ argument: 1, mask: 0xffffff00, equals: 0x8900 }]
    where: [noNamespaces]
    answer: broker
    reason: SIOCGIFCONF and its relatives would list the host's interfaces
  - syscalls: [prlimit64]
    when: [{ argument: 0, differs: true, equals: 0 }]
    where: [noNamespaces]
    answer: broker
    reason: &otherProcesses these calls can target any process of the same user
  - syscalls: [setpriority, ioprio_set, sched_setaffinity, sched_setattr, sched_setparam, sched_setscheduler]
    where: [noNamespaces]
    answer: broker
    reason: *otherProcesses
  - syscalls: [shmget, shmat, shmctl, semget, semop, semtimedop, semctl, msgget, msgsnd, msgrcv, msgctl, mq_open, mq_unlink]
    where: [noNamespaces]
    answer: ENOSYS
    reason: System V objects and message queues would be shared with the host
