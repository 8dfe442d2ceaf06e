# Each SBPL keyword that Cordon generates, grouped by a public profile that uses it. SBPL is undocumented, and
# sandbox-exec rejects a profile that contains an unknown keyword.

- source: "Apple's App Sandbox profile, System/Library/Sandbox/Profiles/application.sb (github.com/knightsc/sandbox_profiles)"
  operations: [default, file-read*, file-write*, file-write-data, file-ioctl, file-link, file-mount, file-unmount,
    process-exec, process-fork, process-info*, nvram*, mach-lookup, network-inbound, network-outbound]
  filters: [literal, subpath, regex, param, require-all, extension, global-name, vnode-type DIRECTORY]

- source: "WebKit, Source/WebKit/GPUProcess/mac/com.apple.WebKit.GPUProcess.sb.in (github.com/WebKit/WebKit)"
  operations: [file-map-executable, file-read-metadata, iokit-get-properties, sysctl-read]
  filters: [sysctl-name, sysctl-name-prefix, ipc-posix-name-prefix]

- source: "WebKit, Source/WebKit/NetworkProcess/mac/com.apple.WebKit.NetworkProcess.sb.in (github.com/WebKit/WebKit)"
  operations: [file-write-create]
  filters: [xpc-service-name-prefix]

- source: "Nix, src/libstore/unix/build/sandbox-defaults.sb (github.com/NixOS/nix)"
  operations: [signal, system-socket, file-write-setugid]
  filters: [target same-sandbox]

- source: "Codex, codex-rs/core/src/seatbelt_base_policy.sbpl (github.com/openai/codex)"
  operations: [sysctl-write, ipc-posix-sem, pseudo-tty]

- source: "Codex, codex-rs/sandboxing/src/seatbelt.rs (github.com/openai/codex)"
  operations: [file-write-unlink, network-bind, system-fcntl]
  filters: [socket-domain AF_UNIX, fcntl-command]

# The remaining keywords appear only in excerpts, not in a complete profile of known origin.
- source: a decompiled copy of Apple's blastdoor-messages profile, and several smaller projects' profiles
  operations: [file-clone]

- source: several smaller projects' profiles
  operations: [file-write-flags, file-write-acl]
  filters: [remote tcp4, require-any, require-not, vnode-type REGULAR-FILE]
