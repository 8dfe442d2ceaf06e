// A workspace, and edits that leave every kind of entry in an overlay's upper directory.
export const HOST_FILES = {
  edited: 'old\n',
  deleted: '',
  'replaced/stale': '',
  'removed/deep/file': 'deep\n',
  kept: 'kept\n',
};

export const EDIT_SCRIPT = `echo new >edited; touch -d @1000.5 edited; rm -r deleted replaced removed
  mkdir -p replaced private/empty; touch replaced/fresh $'\\xff\\n'; ln -s missing symlink; chmod 700 private
  echo linked >link-1; ln link-1 link-2; seq 50000 >large; chmod 751 large; truncate -s 8M sparse; echo end >>sparse`;

/** Prints the type, mode and content of every path, and the link count and mtime of every file. */
export const SNAPSHOT_SCRIPT = `export LC_ALL=C
  { find . -printf '%p %y %m %l\\n'; find . -type f -printf '%p %n %Ts\\n' -exec cksum {} +; } | sort | cat -v`;
