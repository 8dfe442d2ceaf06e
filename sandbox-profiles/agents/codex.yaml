# Codex, authenticated with an API key. See docs/sessions.md.
#
#   cordon secret set CODEX_API_KEY
#   cordon run --session --policy agent:codex -- codex --sandbox danger-full-access
#
# `codex exec` reads the variable. The interactive Codex first needs a login, which stores the placeholder:
#
#   cordon run --session-name codex --policy agent:codex -c 'printenv CODEX_API_KEY | codex login --with-api-key'
#
# --session keeps ~/.codex. The host's copy is not visible.
# Codex's own sandbox runs bubblewrap, which a job cannot, and no variable disables it. With the option above,
# Codex's commands are confined by this policy alone.
extends: workspace

network:
  allow: ["api.openai.com:443"]

# The variable contains a placeholder, which the gateway replaces in requests to this host.
secrets:
  CODEX_API_KEY: { hosts: ["api.openai.com:443"] }

# The limits cover the agent and every build that it runs, over the whole session.
limits:
  cpuTime: 24h
  memory: 8GB
