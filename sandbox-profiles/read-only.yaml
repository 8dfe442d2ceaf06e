# Grants read access to the user's toolchains and to the workspace, except its secrets. Only scratch space is writable.
extends: sealed

filesystem:
  read: [$WORKSPACE]
  toolchains: true

  # Hides small untracked files whose content is a credential, and the credentials in a repository's config.
  hideCredentials: true

  # These patterns exempt a file that is in HEAD (which `git show` can print), a file that a job wrote, and a file that
  # contains only public certificates.
  hideUncommitted:
    - "*.env"
    - .env*
    - "!.env*/"          # a directory of this name is a Python virtual environment
    - "!*.env/"
    - .dev.vars*
    - "!.env.example"
    - "!.env.sample"
    - "!.env.template"
    - "!.dev.vars.example"
    # Private keys
    - "*.pem"
    - "*.key"
    - "*.p12"
    - "*.pfx"
    - "*.p8"
    - "*.jks"
    - "*.keystore"
    - "*.kdbx"
    - "*.keytab"
    - "*.ovpn"
    - "*.ppk"
    - id_rsa*
    - id_dsa*
    - id_ecdsa*
    - id_ed25519*
    - "!id_*.pub"
    # Credential files
    - .ssh/
    - .aws/
    - .gnupg/
    - .kube/
    - .azure/
    - .secrets
    - kubeconfig*
    - "*.kubeconfig"
    - .netrc
    - _netrc
    - .npmrc
    - .yarnrc
    - .yarnrc.yml
    - .pypirc
    - .pgpass
    - .my.cnf
    - .s3cfg
    - .boto
    - .htpasswd
    - .vault-token
    - .vault_pass*
    - .sentryclirc
    - .terraformrc
    - .git-credentials
    - .dockercfg
    - "**/.docker/config.json"
    - "**/.cargo/credentials*"
    - "**/.gem/credentials"
    - "**/.streamlit/secrets.toml"
    - auth.json
    - credentials.json
    - credentials.y*ml
    - credentials.tfrc.json
    - .credentials.json
    - service-account*.json
    - service_account*.json
    - serviceAccount*.json
    - client_secret*.json
    - application_default_credentials.json
    - local.settings.json
    - secrets.json
    - secrets.toml
    - secrets.y*ml
    - "*.secret.yaml"
    - "*.secrets.yaml"
    - "*.tfvars"
    - "*.tfvars.json"
    - "*.tfstate"
    - "*.tfstate.backup"
    - terraform.tfstate.*.backup
    # GNOME's editors save any file under such a name, and then rename it.
    - .goutputstream-*
    # Installed packages are public, and ship test keys and certificates.
    - "!**/node_modules/**"
    - "!**/site-packages/**"

env:
  # These variables select among the installed toolchains.
  pass: [RUSTUP_HOME, RUSTUP_TOOLCHAIN, PYENV_ROOT, PYENV_VERSION, RBENV_VERSION, JAVA_HOME, GOROOT, VIRTUAL_ENV, CONDA_PREFIX]

# These limits are sufficient for a typical build.
limits:
  wallTime: 10m
  sessionTime: 12h
  cpuTime: 2h
  memory: 4GB
  processes: 4096
  disk: 20GB
