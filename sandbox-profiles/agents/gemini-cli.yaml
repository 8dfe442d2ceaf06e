# Gemini CLI, authenticated with an API key. See docs/sessions.md.
#
#   cordon secret set GEMINI_API_KEY
#   cordon run --session --policy agent:gemini-cli -- gemini
#
# --session keeps ~/.gemini. The host's copy is not visible.
extends: workspace

network:
  allow: ["generativelanguage.googleapis.com:443"]

# The variable contains a placeholder, which the gateway replaces in requests to this host.
secrets:
  GEMINI_API_KEY: { hosts: ["generativelanguage.googleapis.com:443"] }

env:
  pass: [GEMINI_MODEL]
  set:
    # Gemini CLI's own sandbox starts a container, which a job cannot. This overrides settings.json,
    # but not the --sandbox option.
    GEMINI_SANDBOX: "false"

# The limits cover the agent and every build that it runs, over the whole session.
limits:
  cpuTime: 24h
  memory: 8GB
