#include "entries.h"
#include "history.h"
#include "open.h"
#include "stores.h"
#include "writes.h"
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#define BLOCK_BYTES 4096
/* ext4 stores a shorter symlink in its inode. */
#define MIN_BLOCK_SYMLINK_LENGTH 60
#define COPY_CHUNK_BYTES (1 << 30)

static long encode_errno(long result) { return result < 0 ? -errno : 0; }

/* Whether a directory or a symlink occupies a block. Regular files are measured by track_file(). */
static bool has_data_block(mode_t mode, size_t size) {
  return S_ISDIR(mode) || (S_ISLNK(mode) && size >= MIN_BLOCK_SYMLINK_LENGTH);
}

long emulate_create(const Notification *call, int directory_fd, uint64_t address, mode_t mode, uint64_t argument) {
  char link_text[PATH_MAX] = "";
  long result = S_ISLNK(mode) ? read_job_path(call, argument, link_text) : 0;
  if (result < 0) return result;
  SCOPED_TARGET(target);
  Classification classification;
  Response response;
  Query query = {.operation = "create", .argument = link_text, .mode = mode};
  result = resolve_argument(call, directory_fd, address, LAST_ENTRY, false, &target);
  /* `mkdir -p` relies on EEXIST for directories that are not granted. */
  if (result == 0 && target.exists && S_ISDIR(target.status.st_mode)) return -EEXIST;
  if (result == 0) result = check_access(call, query, ACCESS_WRITE, &target, &classification, &response);
  if (result == VERDICT_ALLOW) result = prepare_creation(call, &target, &classification, mode);
  if (result == 0 && !target.exists) result = preserve_target(&target, &classification, "create");
  if (result != 0) return report_result("create", 0, &target, result);

  const char *name = get_entry_name(&target);
  if (S_ISDIR(mode)) result = encode_errno(mkdirat(target.directory_fd, name, mode & 07777));
  else if (S_ISLNK(mode)) result = encode_errno(symlinkat(link_text, target.directory_fd, name));
  else result = encode_errno(mknodat(target.directory_fd, name, mode, (unsigned)argument));
  if (result == 0 && classification.is_guarded) record_creation(target.directory_fd, name);
  if (result == 0 && classification.is_metered && has_data_block(mode, strlen(link_text))) add_disk_growth(BLOCK_BYTES);
  return report_result("create", 0, &target, result);
}

/* Tracks a file that is about to be unlinked: its blocks are freed only when its last descriptor is closed. */
static void track_unlink(const Target *target, const Classification *classification) {
  if (!classification->is_metered || !target->exists || !S_ISREG(target->status.st_mode)) return;
  int fd = target->status.st_blocks > 0 ? open_target(target, O_PATH | O_NOFOLLOW, 0) : -1;
  if (fd >= 0) track_unlinked_file(fd, &target->status);
}

static long remove_entry(const Notification *call, Target *target, int flags) {
  Classification classification;
  Response response;
  Query query = {.operation = "remove", .flags = flags};
  long result = check_access(call, query, ACCESS_WRITE, target, &classification, &response);
  if (result != VERDICT_ALLOW) return result == VERDICT_DONE ? 0 : result;
  bool has_expected_type = target->exists && !S_ISDIR(target->status.st_mode) == !(flags & AT_REMOVEDIR);
  if (has_expected_type && (result = preserve_target(target, &classification, "remove")) < 0) return result;
  track_unlink(target, &classification);
  result = encode_errno(unlinkat(target->directory_fd, get_entry_name(target), flags));
  if (!classification.is_metered) return result;
  if (result == -ENOTEMPTY) {
    /* NFS keeps a .nfs entry for each unlinked file that is still open. */
    sweep_tracked_files();
    result = encode_errno(unlinkat(target->directory_fd, target->name, flags));
  }
  if (result == 0 && target->exists && has_data_block(target->status.st_mode, target->status.st_size))
    add_disk_growth(-BLOCK_BYTES);
  return result;
}

long emulate_remove(const Notification *call, int directory_fd, uint64_t address, int flags) {
  if (flags & ~AT_REMOVEDIR) return -EINVAL;
  SCOPED_TARGET(target);
  long result = resolve_argument(call, directory_fd, address, LAST_ENTRY, false, &target);
  if (result == 0 && has_invalid_trailing_slash(&target)) return -ENOTDIR;
  return report_result("remove", 0, &target, result == 0 ? remove_entry(call, &target, flags) : result);
}

/* An existing file is unlinked, so that the copy is not written through its symlink or into its other hard links. */
static long prepare_destination(const Notification *call, Target *destination, bool should_replace, off_t size) {
  Classification classification;
  long result = classify_target(destination, ACCESS_WRITE, &classification);
  if (result < 0) return result;
  if (destination->has_trailing_slash) return should_replace ? -ENOTDIR : -ENOENT;
  if (!has_disk_space(size)) return -ENOSPC;
  if (!destination->exists || classification.is_triggered) return 0;
  if (!should_replace) return -EEXIST;
  if ((result = remove_entry(call, destination, 0)) == 0) destination->exists = false;
  return result;
}

static bool is_entry_of_fd(const Target *target, int fd) {
  struct stat entry_status, fd_status;
  return fstatat(target->directory_fd, target->name, &entry_status, AT_SYMLINK_NOFOLLOW) == 0 &&
         fstat(fd, &fd_status) == 0 && entry_status.st_dev == fd_status.st_dev &&
         entry_status.st_ino == fd_status.st_ino;
}

static long copy_content(int input_fd, int output_fd, const struct stat *status) {
  long result = ioctl(output_fd, FICLONE, input_fd) ? 1 : 0;
  while (result > 0) result = sendfile(output_fd, input_fd, NULL, COPY_CHUNK_BYTES);
  struct timespec times[] = {status->st_atim, status->st_mtim};
  return result < 0 || fchmod(output_fd, status->st_mode & 0777) || futimens(output_fd, times) ? -errno : 0;
}

/* Performs a rename or a link as a copy, so that the job's links and descriptors of the source cannot change it. */
static long copy_file(const Notification *call, const Target *source, Target *destination, bool should_replace) {
  long input_fd = open_file(call, source, O_RDONLY | O_NOFOLLOW, 0);
  if (input_fd < 0) return input_fd;
  struct stat status;
  long result = encode_errno(fstat((int)input_fd, &status));
  if (result == 0)
    result = S_ISREG(status.st_mode) ? prepare_destination(call, destination, should_replace, status.st_size) : -EPERM;
  long output_fd = result ? result : open_file(call, destination, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0);
  if (output_fd >= 0) {
    result = copy_content((int)input_fd, (int)output_fd, &status);
    if (result < 0 && !destination->exists && is_entry_of_fd(destination, (int)output_fd))
      unlinkat(destination->directory_fd, destination->name, 0);
    close((int)output_fd);
  }
  close((int)input_fd);
  return output_fd < 0 ? output_fd : result;
}

/* Returns the verdict on a rename or a link. */
static long check_rename_or_link(const Notification *call, Query query, const Target *source,
                                 const Target *destination) {
  Classification old_class, new_class;
  bool is_link = streq(query.operation, "link");
  long verdict = classify_target(source, ACCESS_WRITE, &old_class);
  if (verdict == 0) verdict = classify_target(destination, ACCESS_WRITE, &new_class);
  if (verdict != 0) return verdict;
  /*
   * The history does not record a change in a store, so no inode may have a name both there and elsewhere. A package
   * manager that gets EXDEV for a link needs five more calls to copy the file.
   */
  if (source->exists && old_class.is_stored != new_class.is_stored) {
    bool is_cached_file = S_ISREG(source->status.st_mode) && find_cache_relative_path(source->path);
    return is_link && is_cached_file && new_class.is_guarded && !new_class.is_triggered ? VERDICT_COPY : -EXDEV;
  }
  import_children(source, true);

  /* Moving a directory to another zone changes the rules for its files. */
  bool has_directory = (source->exists && S_ISDIR(source->status.st_mode)) ||
                       (destination->exists && S_ISDIR(destination->status.st_mode));
  bool is_same_zone = old_class.zone_length == new_class.zone_length &&
                      !strncmp(source->path, destination->path, new_class.zone_length);
  /* Another job could otherwise replace a file with a directory after the check. */
  if (!is_same_zone && acquire_exclusive_lock()) return RETRY_SYSCALL;
  query.path = source->path;
  query.argument = destination->path;
  Response response;
  if (old_class.is_triggered || new_class.is_triggered || (has_directory && !is_same_zone))
    verdict = request_verdict(call, query, ACCESS_WRITE, &response);
  if (verdict == VERDICT_ALLOW) verdict = inspect_content(call, query, source, old_class.inspection, -1);
  if (verdict == VERDICT_ALLOW) verdict = inspect_content(call, query, destination, new_class.inspection, -1);
  /* The kernel fails the other calls. */
  if (source->exists && !(destination->exists && (is_link || query.flags & RENAME_NOREPLACE))) {
    if (verdict == VERDICT_ALLOW) verdict = preserve_target(source, &old_class, is_link ? "metadata" : "move");
    if (verdict == VERDICT_ALLOW)
      verdict = preserve_target(destination, &new_class, query.flags & RENAME_EXCHANGE ? "move" : "remove");
  }
  if (verdict != VERDICT_ALLOW) return verdict;

  track_unlink(destination, &new_class);
  /* The source was readable, so the destination is reported as job-authored and stays readable. */
  if (new_class.inspection != INSPECT_NONE && new_class.inspection != old_class.inspection && source->exists &&
      S_ISREG(source->status.st_mode)) {
    int fd = open_target(source, O_PATH | O_NOFOLLOW, 0);
    if (fd >= 0) track_file(fd, &source->status, new_class.inspection);
  }
  return VERDICT_ALLOW;
}

static bool is_same_file(const Target *a, const Target *b) {
  return streq(a->path, b->path) ||
         (a->exists && b->exists && a->status.st_dev == b->status.st_dev && a->status.st_ino == b->status.st_ino);
}

static long rename_entry(Target *source, Target *destination, unsigned flags) {
  return encode_errno(syscall(SYS_renameat2, source->directory_fd, get_entry_name(source), destination->directory_fd,
                              get_entry_name(destination), flags));
}

long emulate_rename(const Notification *call, const uint64_t arguments[4], unsigned flags) {
  SCOPED_TARGET(source);
  SCOPED_TARGET(destination);
  long result = resolve_argument(call, (int)arguments[0], arguments[1], LAST_ENTRY, false, &source);
  if (result < 0) return result;
  result = resolve_argument(call, (int)arguments[2], arguments[3], LAST_ENTRY, false, &destination);
  if (result == 0 && has_invalid_trailing_slash(&source)) return -ENOTDIR;
  if (result == 0)
    result = check_rename_or_link(call, (Query){.operation = "rename", .flags = flags}, &source, &destination);
  if (result == VERDICT_DONE) return 0;
  if (result == VERDICT_COPY) {
    /* rename() changes nothing if both names are one file, where a copy would destroy it. */
    if (is_same_file(&source, &destination)) return flags & RENAME_NOREPLACE ? -EEXIST : 0;
    result = copy_file(call, &source, &destination, !(flags & RENAME_NOREPLACE));
    return result < 0 ? result : remove_entry(call, &source, 0);
  }
  if (result == VERDICT_ALLOW) {
    /* If the source was absent, the verdict does not cover a directory that has been created since. */
    result = source.exists ? rename_entry(&source, &destination, flags) : -ENOENT;
    if (result == -EXDEV && (S_ISDIR(source.status.st_mode) || flags & RENAME_EXCHANGE)) {
      /* An overlay cannot rename a directory of its lower layer until the daemon has recreated it in the upper one. */
      Response response;
      Query query = {.operation = "copyUp", .path = source.path, .argument = destination.path, .flags = flags};
      result = request_verdict(call, query, ACCESS_WRITE, &response);
      if (result == VERDICT_DONE) result = rename_entry(&source, &destination, flags);
    }
  }
  report_result("renameFrom", flags, &source, result);
  return report_result("renameTo", flags, &destination, result);
}

long emulate_link(const Notification *call, const uint64_t arguments[4], int flags) {
  if (flags & ~(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)) return -EINVAL;
  SCOPED_TARGET(source);
  SCOPED_TARGET(destination);
  LastComponent last_mode = flags & AT_SYMLINK_FOLLOW ? LAST_FOLLOW : LAST_NO_FOLLOW;
  long result = resolve_argument(call, (int)arguments[0], arguments[1], last_mode, flags & AT_EMPTY_PATH, &source);
  if (result < 0) return result;
  result = resolve_argument(call, (int)arguments[2], arguments[3], LAST_ENTRY, false, &destination);
  if (result == 0) result = check_rename_or_link(call, (Query){.operation = "link"}, &source, &destination);
  if (result == VERDICT_COPY) return copy_file(call, &source, &destination, false);
  if (result != VERDICT_ALLOW) return report_result("create", 0, &destination, result);

  /* Only the inode that was checked is linked. */
  long fd = source.exists ? open_verified_fd(&source, O_PATH) : -ENOENT;
  if (fd < 0) return fd;
  result = encode_errno(linkat(AT_FDCWD, get_fd_path(fd).text, destination.directory_fd, get_entry_name(&destination),
                               AT_SYMLINK_FOLLOW));
  close(fd);
  return report_result("create", 0, &destination, result);
}
