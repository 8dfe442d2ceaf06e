// Tests the calls that read metadata: they match the host for visible files, and disclose nothing of a hidden file.
import t from 'tap';
import { UNGUARDED_REQUEST } from '../support/file-rules.js';
import { startSuite } from './suite.js';

const { daemon, testEachBackend } = await startSuite(t);

/** Prints each method that reads the size, the link text or the name of the file `hidden/.ssh/key`. */
const DISCLOSURE_SCRIPT = `
import ctypes, mmap, os, sys
libc = ctypes.CDLL(None)
AT_FDCWD, AT_EMPTY_PATH, SECRET_BYTES, ATTEMPT_COUNT = -100, 0x1000, 12345, 200
def read_size(path, flags=0):
    status = ctypes.create_string_buffer(256)
    return libc.statx(AT_FDCWD, path, flags, 0x200, status) == 0 and int.from_bytes(status[40:48], "little")
def read_size_by_descriptor(path):
    fd = libc.open(path, os.O_PATH)
    try: return fd >= 0 and os.fstat(fd).st_size
    except FileNotFoundError: return False
    finally: libc.close(fd)
def read_link(path):
    text = ctypes.create_string_buffer(64)
    return libc.readlink(path, text, 64) > 0 and text.value

os.symlink("hidden/.ssh/key", "alias")
os.makedirs("hidden/Xssh")
buffer = mmap.mmap(-1, 128)
buffer[:15], buffer[64:80] = b"hidden/Xssh/key", b"hidden/Xssh/link"
key_path, link_path = (ctypes.byref(ctypes.c_char.from_buffer(buffer, offset)) for offset in (0, 64))
child_pid = os.fork()
while child_pid == 0:
    for byte in b".X": buffer[7] = buffer[71] = byte
for name, is_disclosed in dict(
    race=lambda: read_size(key_path) == SECRET_BYTES,
    empty_path_flag=lambda: read_size(b"hidden/.ssh/key", AT_EMPTY_PATH) == SECRET_BYTES,
    symlink=lambda: read_size(b"alias") == SECRET_BYTES,
    path_descriptor=lambda: read_size_by_descriptor(key_path) == SECRET_BYTES,
    readlink=lambda: read_link(link_path) == b"canary",
    access=lambda: libc.access(key_path, os.R_OK) == 0,
    listxattr=lambda: libc.listxattr(key_path, None, 0) >= 0,
    inotify=lambda fd=libc.inotify_init(): libc.inotify_add_watch(fd, key_path, 2) >= 0,
).items():
    # The control run repeats each method until it succeeds.
    attempts = iter(int, 1) if sys.argv[1] == "control" else range(ATTEMPT_COUNT)
    if any(is_disclosed() for _ in attempts): print(name, end=" ")
os.kill(child_pid, 9)
`;

testEachBackend("no metadata call discloses a hidden file's status, even if the job changes the path", async (t) => {
  const runScript = (mode, overrides) => {
    const workspace = daemon.createWorkspace({ 'hidden/.ssh/key': 'x'.repeat(12345) });
    daemon.runOnHost(workspace, 'ln -s canary hidden/.ssh/link');
    return daemon.run({ workspace, argv: ['python3', '-c', DISCLOSURE_SCRIPT, mode], ...overrides });
  };
  t.has(await runScript('control', UNGUARDED_REQUEST), {
    stdout: 'race empty_path_flag symlink path_descriptor readlink access listxattr inotify ',
  });
  t.has(await runScript('guarded', { policy: { extends: 'workspace', filesystem: { hide: ['.ssh'] } } }), {
    exitCode: 0,
    stdout: '',
    stderr: '',
  });
});

const COMPARISON_SCRIPT = `
import ctypes, errno, os, socket, stat
libc = ctypes.CDLL(None)
os.mkfifo("fifo"); socket.socket(socket.AF_UNIX).bind("socket"); os.mkdir("directory")
os.symlink("file", "link"); os.symlink("absent", "dangling"); os.symlink("loop", "loop")
os.close(os.open("unreadable", os.O_CREAT, 0))
summarize_status = lambda status: (stat.filemode(status.st_mode), 0 if stat.S_ISDIR(status.st_mode) else status.st_size)
open_path = lambda path: os.open(path, os.O_PATH | os.O_NOFOLLOW)
for path in "file link dangling loop fifo socket directory unreadable absent file/ link/ directory/..".split() + [""]:
    for name, action in dict(
        stat=lambda: summarize_status(os.stat(path)),
        lstat=lambda: summarize_status(os.lstat(path)),
        access=lambda: [os.access(path, mode) for mode in (os.F_OK, os.X_OK)],
        readlink=lambda: os.readlink(path),
        listxattr=lambda: os.listxattr(path, follow_symlinks=False),
        getxattr=lambda: os.getxattr(path, "security.absent"),
        fstat=lambda: summarize_status(os.fstat(open_path(path))),
        proc=lambda: summarize_status(os.stat("/proc/self/fd/%d" % open_path(path))),
        readlinkat=lambda: os.readlink("", dir_fd=open_path(path)),
        lchmod=lambda: (libc.lchmod(path.encode(), 0o700), summarize_status(os.lstat(path))),
    ).items():
        try: print(name, path, action())
        except OSError as error: print(name, path, errno.errorcode[error.errno])
print(os.readlink("/proc/self") == str(os.getpid()), os.readlink("/proc/self/cwd") == os.getcwd())
inotify_fd = libc.inotify_init()
print(libc.inotify_add_watch(inotify_fd, b"directory", 0x100))
os.mkdir("directory/created")
print(os.read(inotify_fd, 256)[16:].rstrip(b"\\0"))
`;

testEachBackend('metadata calls and O_PATH descriptors give the same results as on the host', async (t) => {
  const createWorkspace = () => daemon.createWorkspace({ file: 'content', 'compare.py': COMPARISON_SCRIPT });
  const command = 'umask 022; python3 compare.py';
  const expected = daemon.runOnHost(createWorkspace(), command);
  t.match(expected, /^fstat link \('lrwxrwxrwx', 4\)$[^]*True True\n1\nb'created'/m);
  t.has(await daemon.runShell(createWorkspace(), command), { stdout: expected, stderr: '' });
});
