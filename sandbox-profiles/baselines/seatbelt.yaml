# The fixed rules of every Seatbelt profile. A rule with no filter applies to every use of the operation.
# The last matching rule applies, except that a rule for file-write-unlink overrides one for file-write* in any order.
# The launcher passes two parameters: MARK, a unique process tag, and TERMINAL, the command's terminal or /dev/null.

# These rules precede the policy's rules.
opening:
  - deny: [default]
    reason: every operation is denied unless a later rule allows it
  - deny: [process-info*, nvram*, iokit-get-properties, file-map-executable, file-link, file-clone]
    reason: the default rule does not cover these operations
  - deny: [mach-lookup]
    filters: ['(xpc-service-name-prefix "")']
    reason: the default rule does not cover XPC services, which run outside the sandbox

  - allow: [process-fork]
    reason: child processes inherit the sandbox
  - allow: [signal, process-info*]
    filters: [(target same-sandbox)]
    reason: a command can signal and inspect only the processes of its own sandbox
  - allow: [mach-lookup]
    filters: ['(global-name (param "MARK"))']
    reason: no service has this name. The launcher finds a command's processes by querying which processes have mach-lookup access to the name
  - allow: [mach-lookup]
    filters: ['(global-name "com.apple.system.opendirectoryd.libinfo")']
    reason: getpwuid needs this service. The keychain, the clipboard, launchd, Launch Services, DNS and trustd stay inaccessible

  - allow: [sysctl-read]
    filters: ['(sysctl-name-prefix "hw.")', '(sysctl-name-prefix "machdep.cpu.")', '(sysctl-name-prefix "sysctl.proc_")',
      '(sysctl-name "kern.hv_vmm_present")', '(sysctl-name "vm.loadavg")']
    reason: runtimes read the CPU count and CPU features
  - allow: [sysctl-read]
    filters: ['(sysctl-name-prefix "kern.os")', '(sysctl-name "kern.version")', '(sysctl-name "kern.hostname")',
      '(sysctl-name "kern.secure_kernel")', '(sysctl-name "kern.iossupportversion")']
    reason: uname and libraries read the OS version
  - allow: [sysctl-read]
    filters: ['(sysctl-name-prefix "kern.max")', '(sysctl-name "kern.argmax")', '(sysctl-name "kern.ngroups")',
      '(sysctl-name "kern.usrstack64")']
    reason: sysconf reads these limits, and thread libraries read the stack address
  - allow: [sysctl-write]
    filters: ['(sysctl-name "kern.grade_cputype")']
    reason: Java queries the CPU type with a sysctl call that Seatbelt classifies as a write
  - allow: [ipc-posix-sem]
    filters: ['(ipc-posix-name-prefix "/mp-")']
    reason: Python's multiprocessing creates semaphores with random names, and unlinks them immediately
  - allow: [system-socket]
    filters: [(socket-domain AF_UNIX)]
    reason: socket pairs and Unix sockets. Later rules restrict the paths that they may connect to

  - allow: [file-read*]
    filters: ['(literal "/")', '(literal "/dev")']
    reason: the dynamic loader opens the root directory, and ttyname lists /dev
  - allow: [file-read-metadata]
    filters: ['(literal "/etc")', '(literal "/tmp")', '(literal "/var")']
    reason: these paths are symlinks into /private, and following a symlink requires file-read-metadata
  - allow: [file-read*]
    filters: ['(literal "/dev/random")', '(literal "/dev/urandom")', '(literal "/dev/autofs_nowait")']
    reason: the random devices, and a device that libc opens so that a path lookup does not block on an automount
  - allow: [file-read*, file-write-data, file-ioctl]
    filters: ['(literal "/dev/null")', '(literal "/dev/zero")', '(literal "/dev/stdin")', '(literal "/dev/stdout")',
      '(literal "/dev/stderr")', '(subpath "/dev/fd")']
    reason: the standard devices, and descriptors that a process already has
  - allow: [file-read*, file-write-data, file-ioctl]
    filters: ['(literal "/dev/tty")', '(literal (param "TERMINAL"))']
    reason: each command runs in a new session, so these paths refer to its own terminal, never to the user's
  - allow: [pseudo-tty]
    reason: programs such as script and expect create pseudo-terminals
  - allow: [file-read*, file-write*, file-ioctl]
    filters: ['(literal "/dev/ptmx")', '(require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty"))']
    reason: the kernel grants this extension only for terminals that were created in the sandbox

# These rules follow the policy's rules, so that no grant overrides them.
closing:
  - deny: [file-clone]
    filters: [(vnode-type DIRECTORY)]
    reason: clonefile checks only the directory itself, so it would copy the hidden files inside
  - deny: [file-write-flags, file-write-acl]
    reason: an immutable file could not be removed from scratch space
  - deny: [file-write-setugid]
    reason: a setuid program would give the user's privileges to other users
  - deny: [file-mount, file-unmount]
    reason: a mount would replace the files at a guarded path
  - deny: [system-fcntl]
    filters: [(fcntl-command 80 110)]
    reason: F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file through a descriptor that is only open for reading
