# System directories and private scratch space. No workspace, no network. Every other policy extends this one.

filesystem:
  # These paths are hidden even if a policy grants the home directory. To unhide one, add it to `hide` with a leading "!".
  hide:
    - ~/.ssh
    - ~/.gnupg
    - ~/.aws
    - ~/.azure
    - ~/.kube
    - ~/.docker
    - ~/.netrc
    - ~/.npmrc
    - ~/.pypirc
    - ~/.pgpass
    - ~/.git-credentials
    - ~/.password-store
    - ~/.config/gcloud
    - ~/.config/gh
    - ~/.config/git/credentials
    - ~/.local/share/keyrings
    - ~/.cargo/credentials
    - ~/.cargo/credentials.toml

env:
  # Locale, time zone and terminal type, so that program output is the same as on the host.
  pass: [LANG, LANGUAGE, "LC_*", TZ, TERM, COLORTERM, NO_COLOR]

limits:
  wallTime: 5m
  sessionTime: 12h   # replaces wallTime for terminals and background processes
  cpuTime: 10m
  memory: 1GB
  processes: 1024    # includes threads
  output: 10MB
  disk: 1GB
