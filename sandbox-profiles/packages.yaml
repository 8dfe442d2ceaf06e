# The workspace policy, plus the registries that the user's package managers are set to use. See baselines/tools.yaml.
extends: workspace

network:
  registries: true
