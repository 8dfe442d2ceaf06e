# Reads and writes the entire workspace, including secrets, git hooks and other files that the host runs automatically.
# Cordon never falls back to this policy: it must be selected by name.
extends: sealed

filesystem:
  write: [$WORKSPACE]
  toolchains: true

# `env` and `limits` are the same as in read-only.yaml.
env:
  pass: [RUSTUP_HOME, RUSTUP_TOOLCHAIN, PYENV_ROOT, PYENV_VERSION, RBENV_VERSION, JAVA_HOME, GOROOT, VIRTUAL_ENV, CONDA_PREFIX]

limits:
  wallTime: 10m
  sessionTime: 12h
  cpuTime: 2h
  memory: 4GB
  processes: 4096
  disk: 20GB
