# Claude Code, authenticated with an API key. See docs/sessions.md.
#
#   cordon secret set ANTHROPIC_API_KEY
#   cordon run --session --policy agent:claude-code -- claude
#
# --session keeps ~/.claude and ~/.claude.json. The host's copies are not visible.
# Claude Code's own sandbox needs namespaces, which a job cannot create. Leave it off, as it is by default.
extends: workspace

filesystem:
  # The native installer's files. An installation from npm is granted with its toolchain.
  read: [~/.local/bin/claude, ~/.local/share/claude]

network:
  allow:
    - "api.anthropic.com:443"
    # The interactive set-up exits unless this host responds. It does not receive the key.
    - "platform.claude.com:443"

# The variable contains a placeholder, which the gateway replaces in requests to this host.
secrets:
  ANTHROPIC_API_KEY: { hosts: ["api.anthropic.com:443"] }

env:
  pass: [ANTHROPIC_MODEL]
  set:
    # Disables updates, telemetry and error reports, which use other hosts.
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"

# The limits cover the agent and every build that it runs, over the whole session.
limits:
  cpuTime: 24h
  memory: 8GB
