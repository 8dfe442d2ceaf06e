# With `filesystem.toolchains`, a directory on the caller's PATH is granted only if it matches an entry here.
# The first entry whose `directory` pattern matches and whose `marker` exists applies.
# Paths are relative to the PATH directory. ./* matches its files, but not its subdirectories.
# In `hide`, a component that is * matches each installed version.
# A symlink in a grant does not extend it, unless the symlink is a program on PATH that no job could have created.
# `isProjectLocal` marks one project's dependencies, which a job's symlink cannot select.

# A symlink to one of these selects its toolchain even from a system directory, or from one that jobs can write.
programs: [node, npm, npx, python, python3, cargo, go, java, ruby]

toolchains:
  - name: a user's own programs
    directory: "**/.local/bin"
    grant: [., ../lib, ../include/node, ../share/uv/python, ../share/uv/tools, ../share/pipx/venvs, ../pipx/venvs,
      ~/.config/yarn/global/node_modules, ../share/yarn/global/node_modules]
    reason: pip --user, pipx, uv and yarn install here. The rest of ~/.local contains keyrings and histories
  - name: conda
    directory: "**/{bin,condabin}"
    marker: ../conda-meta
    grant: [..]
    hide: [../.condarc, ../condarc, ../condarc.d, ../pip.conf, ../etc/npmrc, ../conda-meta/state, ../conda-meta/history,
      ../envs/*/.condarc, ../envs/*/pip.conf, ../envs/*/etc/npmrc, ../envs/*/conda-meta/state]
    reason: a conda environment uses its entire prefix
  - name: pyenv or rbenv
    directory: "**/{shims,bin}"
    marker: ../versions
    grant: [../shims, ../bin, ../libexec, ../versions, ../version, ../plugins, ../pyenv.d, ../rbenv.d]
    hide: [../versions/*/pip.conf, ../versions/*/etc/npmrc, ../versions/*/.condarc, ../versions/*/envs/*/pip.conf]
    reason: a shim calls the version manager, which selects one of the installed versions
  - name: asdf or mise
    directory: "**/shims"
    marker: ../installs
    grant: [., ../bin, ../lib, ../installs, ../plugins, ~/.tool-versions]
    hide: [../installs/*/*/pip.conf, ../installs/*/*/etc/npmrc, ../installs/maven/*/conf/settings.xml]
    reason: a shim calls the version manager, which selects one of the installed versions
  - name: volta
    directory: "**/.volta/bin"
    grant: [., ../tools]
    hide: [../tools/image/node/*/etc/npmrc]
    reason: a shim selects one of the versions installed under tools
  - name: rustup
    directory: "**/{.cargo,cargo}/bin"
    grant: [., ~/.rustup, ../../.rustup, ../../rustup]
    reason: cargo is a proxy for a toolchain in rustup's directory. credentials.toml and config.toml are siblings of bin
  - name: Node
    directory: "**/bin"
    marker: node
    grant: [., ../lib, ../include]
    reason: nvm, fnm and the official archive share this layout. etc/npmrc may contain a token
  - name: a Python virtual environment
    directory: "**/bin"
    marker: ../pyvenv.cfg
    grant: [., ../lib, ../lib64, ../include, ../pyvenv.cfg]
    isProjectLocal: true
    reason: its interpreter is a symlink to another toolchain. pip.conf may contain a password
  - name: Python, Ruby or Rust
    directory: "**/bin"
    marker: [../lib/pkgconfig/python3.pc, ../lib/ruby, ../lib/rustlib]
    grant: [., ../lib, ../libexec, ../include]
    reason: the runtime is installed in its own prefix
  - name: Go
    directory: "**/bin"
    marker: ../pkg/tool
    grant: [., ../pkg, ../src, ../lib, ../VERSION, ../go.env]
    reason: the compiler builds the standard library from source
  - name: Java, Maven or Gradle
    directory: "**/bin"
    marker: [../lib/jvm.cfg, m2.conf, gradle]
    grant: [., ../lib, ../boot, ../include, ../jmods, ../release, ../conf]
    hide: [../conf/settings.xml, ../conf/management]
    reason: SDKMAN and the official archives use this layout
  - name: Homebrew
    directory: "**/{bin,sbin}"
    marker: ../Cellar
    grant: [../bin, ../sbin, ../Cellar, ../opt, ../lib, ../include, ../share]
    reason: its programs are symlinks into the Cellar. etc and var contain services' settings and data
  - name: npm's global prefix
    directory: "**/bin"
    marker: ../lib/node_modules
    grant: [., ../lib/node_modules]
    reason: npm install --global puts symlinks to its packages here. etc/npmrc may contain a token
  - name: pnpm's global programs
    directory: "**/{pnpm,.pnpm,pnpm-global,.pnpm-global}/bin"
    grant: [., ../global, ../.tools, ../nodejs]
    reason: since pnpm 11, its shims run packages under global, which link into the store. The store is a cache
  - name: pnpm's global programs
    directory: "**/{pnpm,.pnpm,pnpm-global,.pnpm-global}"
    grant: [./*, global, .tools, nodejs]
    reason: before pnpm 11, its shims are siblings of the store, which is a cache
  - name: yarn's global programs
    directory: "**/.yarn/bin"
    grant: [., ../lib, ../package.json, ~/.config/yarn/global/node_modules, ~/.local/share/yarn/global/node_modules]
    reason: yarn global add puts symlinks to its packages here, and yarn's installer puts yarn itself
  - name: Node packages
    directory: "**/node_modules/.bin"
    marker: ..
    grant: [..]
    hide: [../.cache, ../.vite]
    isProjectLocal: true
    reason: npm run, npx and yarn's installer add this directory to PATH. A bundler's cache may contain inlined secrets
  - name: Bun
    directory: "**/{.bun,bun}/bin"
    grant: [., ../install/global/node_modules]
    reason: bun add --global puts symlinks to its packages here
  - name: Deno, Go or .NET programs
    directory: "**/{.deno/bin,go/bin,.dotnet/tools}"
    grant: [.]
    reason: these programs are self-contained
