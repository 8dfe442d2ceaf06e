# Reads and writes the workspace. Secrets are hidden, and files that the host runs automatically are protected.
extends: read-only

filesystem:
  write: [$WORKSPACE]

  # Protects the config and hooks of every repository, and the files that they refer to. See baselines/git.yaml.
  protectGit: true

  # A change to a matching path is quarantined, unless one of the user's commits has the new content.
  # The same pattern in a user-defined policy denies the write.
  protect:
    # Run on entering the directory
    - .envrc
    - .envrc.*
    - "**/.direnv/*.rc"
    - mise.toml
    - mise.*.toml
    - .mise.toml
    - .mise.*.toml
    - .mise
    - "**/mise/config*.toml"
    - "**/mise/conf.d"
    - .rtx.toml
    # Run by git hooks that are already installed
    - .husky
    - .huskyrc*
    - .githooks
    - .pre-commit-config.y*ml
    - prek.toml
    - lefthook*.yml
    - lefthook*.yaml
    - lefthook*.toml
    - lefthook*.json
    - lefthook*.jsonc
    - .lefthook*
    - .overcommit.yml
    # Run by other version control systems, and by cargo whenever an editor opens the project
    - "**/.hg/hgrc*"
    - "**/.sl/config"
    - "**/.jj/repo/config.toml"
    - "**/.cargo/config"
    - "**/.cargo/config.toml"
    # Run by editors
    - "**/.vscode/tasks.json"
    - "**/.vscode/settings.json"
    - "**/.vscode/launch.json"
    - "**/.vscode/mcp.json"
    - "*.code-workspace"
    - "*.sublime-project"
    - .idea
    - .zed
    - .helix
    - .exrc
    - .vimrc
    - .nvimrc
    - .nvim.lua
    - .lazy.lua
    - .dir-locals*.el
    - "**/.devcontainer/**/devcontainer.json"
    - .devcontainer.json
    # Run by agents. Their worktrees contain ordinary source files.
    - .mcp.json
    - "**/.claude/*"
    - "!**/.claude/worktrees/"
    - "**/.codex/*"
    - "!**/.codex/worktrees/"
    - "**/.cursor/*"
    - "!**/.cursor/worktrees/"
    - "**/.gemini/*"
    - "!**/.gemini/worktrees/"
    - .windsurf
    - .qwen
    - .roo
    - .kiro
    - .continue
    - .amazonq
    - "**/.clinerules/hooks"
    - "**/.github/hooks"
    - .aider.conf.yml
    - opencode.json*
    - .opencode
    # Installed packages are not opened as projects, and a package manager must be able to remove them.
    - "!**/node_modules/**"
    - "!**/site-packages/**"
