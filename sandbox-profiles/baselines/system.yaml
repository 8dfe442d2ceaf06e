# The paths that every Linux job can read, if they exist. A * matches within the last path component.
# /etc is listed entry by entry, because services store passwords there in world-readable files.

directories:
  - paths: [/usr, /bin, /sbin, /lib, /lib32, /lib64, /libx32]
    reason: programs, libraries and their data
  - paths: [/nix/store, /gnu/store]
    reason: programs and libraries, on Nix and Guix

entries:
  - paths: [/etc/ld.so.cache, /etc/ld.so.conf, /etc/ld.so.conf.d, /etc/ld-musl-*]
    reason: the dynamic loader and the linker find libraries through these files
  - paths: [/etc/alternatives]
    reason: cc, awk, java and editor are symlinks through this directory
  - paths: [/etc/ssl/certs, /etc/ssl/cert.pem, /etc/ssl/openssl.cnf, /etc/pki/tls/certs, /etc/pki/tls/cert.pem,
      /etc/pki/tls/openssl.cnf, /etc/pki/ca-trust, /etc/pki/java, /etc/ca-certificates/extracted, /etc/crypto-policies,
      /etc/pki/tls/openssl.d, /etc/gnutls/config, /etc/gcrypt]
    reason: public certificates and TLS settings, without the directories of private keys
  - paths: [/etc/localtime, /etc/timezone, /etc/locale.alias, /etc/locale.conf, /etc/papersize]
    reason: time zone, locale and paper size
  - paths: [/etc/os-release, /etc/debian_version, /etc/redhat-release, /etc/alpine-release, /etc/lsb-release,
      /etc/fedora-release, /etc/system-release, /etc/dpkg/origins, /etc/rpm]
    reason: build scripts choose binaries and compiler flags by distribution
  - paths: [/etc/protocols, /etc/services, /etc/mime.types, /etc/magic, /etc/shells, /etc/networks, /etc/rpc,
      /etc/netconfig, /etc/login.defs]
    reason: public tables that standard libraries read
  - paths: [/etc/gitattributes]
    reason: these attributes select git's filters and line ends
  - paths: [/etc/terminfo, /etc/inputrc, /etc/vim, /etc/groff, /etc/manpath.config, /etc/man_db.conf, /etc/vimrc,
      /etc/virc, /etc/nanorc, /etc/emacs, /etc/gdb, /etc/gdbinit, /etc/gdbinit.d, /etc/mke2fs.conf]
    reason: configuration of terminal programs
  - paths: [/etc/fonts, /etc/ImageMagick-*, /etc/matplotlibrc, /etc/texmf, /var/lib/texmf, /etc/xml, /etc/sgml,
      /etc/texlive, /etc/ghostscript, /var/lib/ghostscript, /etc/asciidoc, /etc/libreoffice]
    reason: configuration of graphics and typesetting programs
  - paths: [/var/cache/fontconfig]
    reason: without the system's cache, fontconfig reads every font in each new sandbox
  - paths: [/etc/chromium.d, /etc/chromium/chromium.conf, /etc/chromium-browser/default, /etc/firefox-esr]
    reason: the distributions' browsers read their default flags here. Managed policies may contain tokens and are omitted
  - paths: [/etc/java*, /etc/maven/m2.conf, /etc/maven/logging, /etc/python3*, /etc/perl, /etc/php, /etc/R, /etc/mono,
      /etc/dotnet, /etc/php.ini, /etc/php.d, /etc/ocamlfind.conf, /etc/groovy, /etc/tcltk, /var/lib/gems, /var/lib/ghc]
    reason: distributions install parts of these runtimes outside /usr. Maven's settings.xml may contain passwords and is omitted
  - paths: [/etc/postgresql-common/user_clusters]
    reason: Debian's psql wrapper fails without this file
  - paths: [/sys/devices/system/cpu, /sys/kernel/mm/transparent_hugepage]
    reason: runtimes read the CPU count, cache sizes and page sizes

# For the backends that use the host's file system. bubblewrap creates the same devices in its own /dev.
devices:
  - paths: [/dev/null, /dev/zero, /dev/full, /dev/random, /dev/urandom]
    reason: these devices expose no host data
  - paths: [/dev/tty]
    reason: each job runs in a new session, so /dev/tty is its own terminal or fails to open

# Without a PID namespace, a job can read only these /proc entries and those of its sandbox's processes.
proc:
  - paths: [/proc/cpuinfo, /proc/meminfo, /proc/stat, /proc/loadavg, /proc/uptime, /proc/version, /proc/filesystems]
    reason: runtimes and ps read system information
  - paths: [/proc/sys/vm/overcommit_memory, /proc/sys/vm/max_map_count, /proc/sys/kernel/osrelease,
      /proc/sys/kernel/pid_max, /proc/sys/kernel/ngroups_max, /proc/sys/kernel/random/uuid,
      /proc/sys/net/core/somaxconn, /proc/tty/drivers]
    reason: allocators, ps and Go's listeners read these settings

# Private writable directories, whose total size is bounded by `limits.disk`. The home directory is also scratch space.
scratch: [/tmp, /var/tmp, /dev/shm]

# Denied writes that programs expect to fail, and that are therefore not reported as denials.
harmlessWrites:
  - paths: ["**/__pycache__", "**/__pycache__/**"]
    reason: Python tries to cache bytecode beside each module
  - paths: ["**/.git/**/index.lock"]
    reason: git status tries to refresh the index
  - paths: [/var/cache, /var/cache/fontconfig, "/var/cache/fontconfig/**", "/usr/**/fonts/**/.uuid*"]
    reason: fontconfig tries the system's cache before the user's
  - paths: [/run/mount, "/run/mount/**"]
    reason: mount prepares its table before the call that fails
  - paths: ["**/_tmp_[0-9]*_*"]
    reason: pnpm tests each ancestor of a project for a directory that can hold its store
  - paths: ["**/.pyenv/shims/.pyenv-shim", "/var/cache/man/**"]
    reason: pyenv and man try to refresh their own caches

# Denied reads that programs do not need. No result reports them.
harmlessReads:
  - paths: [/sys/fs/selinux, /etc/selinux/config, "/sys/fs/cgroup/**", /sys/fs/cgroup, "/sys/devices/system/node/**",
      /sys/kernel/mm/hugepages]
    reason: coreutils and runtimes probe the system configuration
  - paths: [/etc/host.conf, /etc/gai.conf, /etc/machine-id, "/run/systemd/**", /run/mount,
      "/var/run/nscd/**", "/etc/gnutls/**",
      /etc/ldap/ldap.conf]
    reason: libraries have defaults for these files
  - paths: ["/run/dbus/**", "/var/run/dbus/**", "/run/user/*/bus"]
    reason: browsers print an error for D-Bus at each start, and work without it
  - paths: [/etc/resolv.conf]
    reason: names are resolved by the gateway, never by the host's server
  - paths: [/etc/profile, /etc/bash.bashrc, ~/.bashrc, ~/.bash_profile, ~/.profile, ~/.bash_history, ~/.inputrc]
    reason: a shell starts without these files
  - paths: [~/.config/git/*, ~/.gitignore*]
    reason: the sandbox has copies of the user's git settings

# Paths that programs probe for optional settings and caches. `explain` reports these only for a job that failed.
settings:
  - paths: ["/etc/**", "/sys/**", "/run/**", "/var/cache/**", ~/.*, "~/.*/**"]
    reason: most files in these directories are optional

# Reported by `explain`, but omitted from the policy addition that it proposes.
excludedFromAddition:
  - paths: [~/.npmrc, ~/.netrc, ~/.pypirc, ~/.git-credentials, "~/.cargo/credentials*"]
    reason: tools read these token files at every start, so they would be suggested for every failed job

# Caches and temporary files in a job's home directory. A result reports the loss of any other file there.
disposable:
  - paths: ["~/**/{cache,Cache,.cache,caches,tmp,.tmp,temp,logs,__pycache__}/**", "~/**/*{-,_,.}{cache,cache-mutate}",
      "~/**/*.{lock,lck,log,pid,sock,tmp}"]
    reason: these names are conventional
  - paths: ["~/.local/state/**", "~/.*history", "~/.{lesshst,viminfo,wget-hsts,rnd}", "~/.zcompdump*"]
    reason: programs record their recent use here
  - paths: ["~/.{npm,pnpm-state,gradle,kotlin,java,dotnet,matplotlib,ipython,pki,dbus,fontconfig,mozilla,nv}/**",
      "~/.config/{go/telemetry,configstore,*-nodejs,chromium,google-chrome*,Cypress,libreoffice,matplotlib}/**",
      "~/.local/share/{pki,virtualenv,uv/credentials}/**", "~/.yarn/berry/**", "~/.gnupg/{S.*,.#*,random_seed}"]
    reason: these programs create their state, telemetry or default profile in every run
