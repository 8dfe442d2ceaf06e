/*
 * Determines which calls require a daemon query. A zone is a directory with a list of triggers from the daemon: the
 * names to which a rule may apply in it or its subdirectories. A directory whose name is a trigger starts another zone.
 * For a path that matches no trigger, the daemon's verdict would be VERDICT_ALLOW.
 */
#pragma once
#include "../messages.h"

typedef enum { ACCESS_READ = 1, ACCESS_WRITE = 2 } Access;

/* The files whose content the daemon inspects: none, small ones with a content marker, or all. */
typedef enum { INSPECT_NONE, INSPECT_MARKED, INSPECT_ALL } Inspection;

typedef struct {
  bool is_accessible; /* The path is within one of the sandbox's roots. */
  bool is_writable;   /* Its mode, owner and times may be changed. */
  bool is_guarded;    /* File rules apply in its root. */
  bool is_stored;     /* It is in the store of caches and persistent directories. */
  bool is_metered;    /* Its growth counts towards the disk limit. */
  bool is_triggered;
  Inspection inspection;
  size_t zone_length; /* The zone's path is the classified path's prefix of this length. */
} Classification;

/* Reads the roots, the hidden, inspected and index names, the content markers and the copy suffixes. */
void configure_zones(Message *message);

/* Adds the job's own terminal to the roots. */
void add_terminal_root(int fd);

/* Reads the quarantined files' names and directories, takes ownership of `message`, and clears the zone cache. */
void update_quarantined_files(Message *message);

void clear_zone_cache(void);

/* Whether `path`, if it has no symlink, is in a root that is read-only and not guarded. */
bool is_in_system_root(const char *path);

/* Whether the absolute `path`, if it has no symlink, is in any root. */
bool is_in_root(const char *path);

/* Whether `path` is in a home directory that is deleted with the sandbox. */
bool is_in_scratch_home(const char *path);

/* Whether the absolute `path`, if it has no symlink, is in a system root or a guarded root. */
bool is_in_granted_root(const char *path);

/* Returns 0 or a negative errno. */
long classify_path(const char *path, Access access, Classification *classification);

/* Whether a component of `path` may be hidden or quarantined, so that its metadata may differ from the host's. */
bool has_virtual_name(const char *path);

/* If `path` is in a stored directory that has a host cache, returns its suffix beneath that directory. */
const char *find_cache_relative_path(const char *path);

/* Whether a component of `path` names a cache's index, which the host may have updated. */
bool has_index_name(const char *path);

bool has_quarantined_files(const char *directory);

/* Whether a listing inspects the content of a file with this name. */
bool is_inspected_name(const char *name);

/* Whether `inspection` covers a file of `size` bytes. */
bool is_inspected_size(Inspection inspection, off_t size);

/* Whether the file contains a marker of a credential. */
bool has_content_marker(int fd);

long get_monotonic_ms(void);
