# The paths that every macOS job can read, if they exist. A * matches within the last path component.
# Seatbelt matches paths with symlinks resolved, so /etc and /var are written as their real paths under /private.

directories:
  - paths: [/bin, /sbin, /usr/bin, /usr/sbin, /usr/lib, /usr/libexec, /usr/share]
    reason: programs, libraries and their data. /usr/local is omitted, since Homebrew stores services' data there
  - paths: [/System/Library, /System/iOSSupport, /System/Cryptexes, /System/Volumes/Preboot/Cryptexes, /Library/Apple]
    reason: frameworks, the shared library cache and Rosetta. /System as a whole would include the data volume too
  - paths: [/Library/Developer/CommandLineTools, /Library/Frameworks, /Library/Java, /Library/Perl, /Library/Ruby]
    reason: git, cc and python3 in /usr/bin only forward to the developer tools. Runtimes' installers use the other directories
  - paths: [/nix/store]
    reason: programs and libraries, on Nix

entries:
  - paths: [/Applications/Xcode*.app, /Library/Preferences/com.apple.dt.Xcode.plist]
    reason: the developer tools, if Xcode provides them, and the plist that records acceptance of its licence
  - paths: [/private/var/select, /private/var/db/xcode_select_link]
    reason: symlinks that select the sh implementation and the developer directory
  - paths: [/private/var/db/timezone, /private/etc/localtime]
    reason: time zone
  - paths: [/private/etc/ssl/cert.pem, /private/etc/ssl/certs, /private/etc/ssl/openssl.cnf]
    reason: public certificates and TLS settings
  - paths: [/opt/homebrew/etc/ca-certificates, /opt/homebrew/etc/openssl@3/cert.pem, /opt/homebrew/etc/openssl@3/openssl.cnf,
      /usr/local/etc/ca-certificates, /usr/local/etc/openssl@3/cert.pem, /usr/local/etc/openssl@3/openssl.cnf]
    reason: certificates and TLS settings of Homebrew's OpenSSL, which Homebrew's Node needs to start
  - paths: [/private/etc/passwd, /private/etc/group, /private/etc/hosts, /private/etc/protocols, /private/etc/services,
      /private/etc/shells, /private/etc/apache2/mime.types]
    reason: public tables that standard libraries read. macOS stores no password in them

# These paths map to the sandbox's private directory, TMPDIR. The host's directories are inaccessible.
scratch: [/private/tmp, /private/var/tmp]
