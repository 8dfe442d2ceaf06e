// The conformance cases that Seatbelt refuses or skips, by title prefix. All other cases must pass, except those of
// kernel.test.js and termination.test.js, which inspect Linux namespaces, seccomp filters and /proc.

/** Maps a title prefix to the expected refusal message. */
export const REFUSED_CASES = {
  "the files.* methods have the job's": /file methods/,
  'ports.expose forwards': /network\.expose/,
  'staged writes are written to the host only': /overlay/,
  '--explain reports': /explain/,
  'a network.allow entry for a range of loopback addresses': /job's own servers/,
};

/** Maps a reason to the title prefixes of the cases skipped on macOS. seatbelt.mac.js tests the macOS equivalents. */
export const LINUX_ONLY_CASES = {
  'the rest of a checkout is not granted on macOS': ['in a subdirectory'],
  "they use a denial's hint, and Seatbelt reports no denials": [
    'a write outside filesystem.write',
    'a write to a hidden or protected path',
    'a host socket in a granted directory',
    'git commit succeeds in a ',
    'a git alias is quarantined',
    'git fails if a filter or a hook cannot run',
    'git signs through',
    'a failed job gets',
    'a program or an interpreter outside the grants',
    'a result names the files in the home directory',
    'code that throws gets a denial',
    'a job that succeeded gets no grant suggestion',
  ],
  'they use Linux-specific files, system calls, tools or messages': [
    'a job cannot change the mode, times',
    'fchmod() works on a memfd',
    'no metadata call discloses',
    'metadata calls and O_PATH descriptors',
    'chown() to another id',
    'secrets are hidden through every path',
    'file rules apply to paths with special characters',
    'cwd and env do not grant access',
    "no job can read the system's root-only files",
    "no job can open the kernel's settings",
    "a job's setuid file",
    'the read-only policy denies opening a FIFO',
    'run rejects a filesystem.hide rule for a generated',
    'no socket type can connect',
    'shell commands print the same output',
    'scratch space is writable, and isolated',
  ],
  'docs/macos.md lists the difference': [
    'a job can bind and connect to its own Unix sockets',
    'scratch files, processes and variables persist',
    'fork() fails with EAGAIN',
    'limits.disk bounds scratch space',
    'a loopback entry in network.allow',
    "a job's server accepts connections only",
    'Python multiprocessing works',
    'npm test starts a server',
  ],
};

export const isLinuxOnly = (title) =>
  Object.values(LINUX_ONLY_CASES)
    .flat()
    .some((prefix) => title.startsWith(prefix));

export const getExpectedRefusal = (title) =>
  Object.entries(REFUSED_CASES).find(([prefix]) => title.startsWith(prefix))?.[1];
