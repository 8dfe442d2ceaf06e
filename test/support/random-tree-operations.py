"""Applies the operations in the JSON array on stdin to the working directory, and prints one line for each.

An operation selects existing paths by index, so most operations succeed whatever the earlier ones did. No path or symlink
target contains "..", so every write stays inside the working directory.
"""

import ctypes
import json
import mmap
import os
import stat
import subprocess
import sys

AT_FDCWD = -100
RENAME_EXCHANGE = 2
# The list is short, so that operations collide on the same paths. The last name is not UTF-8.
FILE_NAMES = [b"a", b"b", b"c", b"d e", b"-\xc3\xa9", b"\xff\n"]
FILE_MODES = [0o644, 0o755, 0o600, 0o444, 0o666, 0o200, 0o000, 0o4755, 0o751]
DIRECTORY_MODES = [0o755, 0o700, 0o555, 0o500, 0o1777, 0o2775, 0o300, 0o000]
CONTENT_SIZES = [0, 1, 7, 100, 4096, 5000, 70_000]
GIT_SCRIPTS = [
    "git reset -q --hard; git clean -qfd",
    "git reset -q --hard HEAD~; git clean -qfdx",
    "rm -rf .git",
    "rm -rf .git; git init -q",
    "mv .git moved.git",
    "git add -A; git commit -qm job",
    "git stash -qu; git stash clear",
    "git checkout -q --orphan orphan; git branch -qD main; git reflog expire --expire=now --all; git gc -q --prune=now",
]


def list_entries(directory=b"."):
    """Yields the path and file type of each accessible entry outside .git, in sorted order."""
    try:
        names = sorted(set(os.listdir(directory)) - {b".git", b"moved.git"})
        entries = [(path, stat.S_IFMT(os.lstat(path).st_mode)) for path in (directory + b"/" + name for name in names)]
    except OSError:
        return
    for path, file_type in entries:
        yield path, file_type
        if file_type == stat.S_IFDIR:
            yield from list_entries(path)


def select_item(items, index):
    return items[index % len(items)]


def select_path(index, *file_types):
    """Returns an existing path of one of `file_types`, or of any type. Raises FileNotFoundError if there is none."""
    paths = [path for path, file_type in list_entries() if not file_types or file_type in file_types]
    if not paths:
        raise FileNotFoundError(f"no entry has one of the file types {file_types}")
    return select_item(paths, index)


def generate_path(index):
    """Returns a path in an existing directory. The path itself may exist."""
    directories = [b"."] + [path for path, file_type in list_entries() if file_type == stat.S_IFDIR]
    return select_item(directories, index // len(FILE_NAMES)) + b"/" + select_item(FILE_NAMES, index)


def generate_content(value):
    size = select_item(CONTENT_SIZES, value)
    return (b"%d\n" % value * size)[:size]


def write_file(path, open_mode, value):
    with open(path, open_mode) as file:
        file.write(generate_content(value))


def write_in_place(path, value):
    """Keeps the size and the modification time, so that only the content shows the change."""
    stats = os.stat(path)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"#", value % max(stats.st_size, 1))
    os.utime(path, ns=(stats.st_atime_ns, stats.st_mtime_ns))


def write_mapping(path, value):
    with open(path, "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED)
    with mapping:
        mapping[value % len(mapping)] ^= 0xFF


def change_mode(path, value, use_descriptor=False):
    mode = select_item(DIRECTORY_MODES if os.path.isdir(path) else FILE_MODES, value)
    if not use_descriptor:
        return os.chmod(path, mode)
    descriptor = os.open(path, os.O_RDONLY)
    os.fchmod(descriptor, mode)
    os.close(descriptor)


def remove_tree(path):
    run_shell('find "$0" -type d ! -perm -700 -exec chmod u+rwx {} ";"; rm -rf "$0"', path)


def run_shell(script, *arguments):
    subprocess.run(["sh", "-c", script, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def exchange_paths(first_path, second_path):
    if ctypes.CDLL(None, use_errno=True).renameat2(AT_FDCWD, first_path, AT_FDCWD, second_path, RENAME_EXCHANGE) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def rename_and_revert(source_path, target_path, value):
    """Changes the entry while it has the other name."""
    os.rename(source_path, target_path)
    if value % 2:
        write_file(target_path + b"/a" if os.path.isdir(target_path) else target_path, "ab", value)
    os.rename(target_path, source_path)


def write_after_rename(source_path, target_path, value):
    with open(source_path, "r+b") as file:
        os.rename(source_path, target_path)
        file.write(generate_content(value))


def write_after_unlink(path, value):
    """Changes the other hard links of `path`, and any link that the history has to its inode."""
    with open(path, "r+b") as file:
        os.unlink(path)
        file.write(generate_content(value))


def replace_atomically(path, value):
    write_file(path + b".tmp", "xb", value)
    os.rename(path + b".tmp", path)


def change_type(path, value):
    remove_tree(path)
    select_item([os.mkdir, lambda path: write_file(path, "xb", value), lambda path: os.symlink(b"a", path)], value)(path)


def resolve_operation(kind, index, other_index, value):
    """Returns the function of an operation, followed by its arguments."""
    select_file = lambda: select_path(index, stat.S_IFREG)
    select_directory = lambda: select_path(index, stat.S_IFDIR)
    select_non_directory = lambda: select_path(index, stat.S_IFREG, stat.S_IFLNK)
    return {
        "create": lambda: (write_file, generate_path(index), "wb", value),
        "overwrite": lambda: (write_file, select_non_directory(), "wb", value),
        "append": lambda: (write_file, select_non_directory(), "ab", value),
        "writeInPlace": lambda: (write_in_place, select_file(), value),
        "writeMapping": lambda: (write_mapping, select_file(), value),
        "writeAfterRename": lambda: (write_after_rename, select_file(), generate_path(other_index), value),
        "writeAfterUnlink": lambda: (write_after_unlink, select_file(), value),
        "replaceAtomically": lambda: (replace_atomically, select_file(), value),
        "truncate": lambda: (os.truncate, select_file(), select_item(CONTENT_SIZES, value)),
        "chmod": lambda: (change_mode, select_path(index), value),
        "fchmod": lambda: (change_mode, select_path(index), value, True),
        "mkdir": lambda: (os.mkdir, generate_path(index)),
        "unlink": lambda: (os.unlink, select_non_directory()),
        "rmdir": lambda: (os.rmdir, select_directory()),
        "removeTree": lambda: (remove_tree, select_directory()),
        "rename": lambda: (os.rename, select_path(index), generate_path(other_index)),
        "renameDirectory": lambda: (os.rename, select_directory(), generate_path(other_index)),
        "renameOntoFile": lambda: (os.rename, select_non_directory(), select_path(other_index, stat.S_IFREG, stat.S_IFLNK)),
        "renameOntoDirectory": lambda: (os.rename, select_directory(), select_path(other_index, stat.S_IFDIR)),
        "renameAndRevert": lambda: (rename_and_revert, select_path(index), generate_path(other_index), value),
        "exchange": lambda: (exchange_paths, select_path(index), select_path(other_index)),
        "link": lambda: (os.link, select_file(), generate_path(other_index)),
        "symlink": lambda: (os.symlink, select_item([*FILE_NAMES, b"a/b", b"/nonexistent/target"], value), generate_path(index)),
        "changeType": lambda: (change_type, select_path(index), value),
        "git": lambda: (run_shell, select_item(GIT_SCRIPTS, value)),
    }[kind]()


def main():
    os.umask(0o022)
    for operation in json.load(sys.stdin):
        description, outcome = operation[0], "ok"
        try:
            function, *arguments = resolve_operation(*operation)
            description = f"{function.__name__}{tuple(arguments)}"
            function(*arguments)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            outcome = getattr(error, "strerror", None) or type(error).__name__
        print(f"{description}: {outcome}", flush=True)


main()
