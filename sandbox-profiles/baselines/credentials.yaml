# The rules by which Cordon detects credential files, in addition to a policy's patterns.

# A job that reads a hidden file with a matching name gets a substitute with only the variable names.
dotenvFiles: '^\.env|\.env$|^\.dev\.vars'

# A job reads a hidden file with one of these names without its credentials. A job's edit preserves them.
settingsFiles: [.npmrc, .yarnrc, .yarnrc.yml]

# A file is a copy of NAME, and is hidden if NAME is, if its name is NAME, .NAME or #NAME followed by some of these
# suffixes. A number counts as one: `.1`, `.~1`.
copySuffixes: [
  "~",                                             # vim, emacs, nano, gedit, JetBrains and cp --backup
  "#",                                             # emacs: #NAME#
  .swp, .swo, .swn, .un,                           # vim: .NAME.swp and .NAME.un~
  .save, .kate-swp, .vsctmp,                       # nano, Kate and VS Code
  ___jb_tmp___, ___jb_old___, ___jb_bak___,        # JetBrains
  .orig, .rej, .tmp, .bak, .backup, .old,          # patch, merge tools, atomic writers and sed -i.bak
]

# With filesystem.hideCredentials, the broker searches each file of minBytes to maxBytes for the markers. The daemon
# then checks whether a match is part of a credential.
content:
  minBytes: 20
  maxBytes: 32768
  markers: [PRIVATE KEY, PuTTY-User-Key-File, AGE-SECRET-KEY-, client-key-data, aws_secret_access_key,
    AWS_SECRET_ACCESS_KEY, SecretAccessKey, AccountKey=, _authToken, oauth_token, '"refresh_token"', '"client_secret"',
    ghp_, gho_, ghu_, ghs_, ghr_, github_pat_, glpat-, xoxb-, xoxp-, sk_live_, rk_live_, sk-ant-, sk-proj-, pypi-AgE]
  # These count only in a file of assignments and comments, such as the target of a `.env` symlink. A URL counts only with a password.
  dotenvMarkers: [PASSWORD=, PASSWD=, PASSPHRASE=, _PASS=, _PWD=, SECRET=, TOKEN=, _KEY=, APIKEY=, _KEY_BASE=, _DSN=, _SALT=,
    _AUTH=, CREDENTIALS=, _URL=, _URI=]
  # A directory listing omits a credential file only if its name has no extension or matches one of these patterns.
  # Other credential files are listed but fail to open, since reading every source file would slow each listing.
  listedNames: ["*.json", "*.yaml", "*.yml", "*.toml", "*.txt", "*.conf", "*.cfg", "*.ini", "*.config", "*.asc", "*.priv",
    "*.private", "*.secret", "*.token", "*.bak", "*.old", "*.orig", "*.backup", "*.pack", "*.idx", "*.mtimes", "*.rev"]
