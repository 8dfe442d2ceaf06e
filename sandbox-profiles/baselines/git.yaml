# The rules for git's files and settings. Keys are in lower case, and * matches a subsection such as a remote's name.

# The entries of a git directory that a job may write directly. A change to any other entry, such as hooks, is
# quarantined, except that config, config.worktree and commondir are checked by content.
writable: [objects, refs, reftable, logs, info, branches, worktrees, modules, lfs, rr-cache, rebase-merge, rebase-apply,
  sequencer, subtree-cache, lost-found, filter-repo, fsmonitor--daemon*, HEAD, "*_HEAD", "*_EDITMSG", "*_MSG",
  "MERGE_*", "BISECT_*", "NOTES_MERGE_*", "RENAMED-*", AUTO_MERGE, EDIT_DESCRIPTION, "REPLACE_EDITOBJ", index, index.*,
  "index_*", sharedindex*, next-index-*, packed-refs*, shallow*, description, gitdir, locked, gc.*, head-name,
  "*.lock", "*.patch", "*.diff", "t??????", "tmp*", ".merge_file_*", ".tmp*"]

# The state files of a paused rebase or cherry-pick, which the user may continue. A change that adds a line matching
# the file's pattern is quarantined.
sequencerFiles:
  rebase-merge/git-rebase-todo: '^\s*(?:x|exec)(?:\s|$)'
  rebase-merge/strategy: '[^\w-]'
  rebase-apply/strategy: '[^\w-]'
  sequencer/opts: '[/\\]'

# The files that these settings refer to are protected, like the directory in core.hooksPath.
commandKeys:
  - keys: [core.fsmonitor, hook.*.command]
    reason: git status and git commit run these commands
  - keys: [filter.*.clean, filter.*.smudge, filter.*.process, diff.*.textconv, diff.*.command, diff.external,
      merge.*.driver, core.sshcommand, core.pager, core.editor, core.askpass, credential.helper, gpg.program]
    reason: common git commands run these commands implicitly

# The hook names that are protected in a bare repository, and in a checkout that is its own core.hooksPath.
hooks: [applypatch-msg, pre-applypatch, post-applypatch, pre-commit, pre-merge-commit, prepare-commit-msg, commit-msg,
  post-commit, pre-rebase, post-checkout, post-merge, pre-push, pre-receive, update, proc-receive, post-receive,
  post-update, reference-transaction, push-to-checkout, pre-auto-gc, post-rewrite, sendemail-validate,
  post-index-change, p4-changelist, p4-prepare-changelist, p4-post-changelist, p4-pre-submit]

# A job's change to one of these settings is written to the host. None of them can specify a command.
allowedKeys:
  - keys: [core.repositoryformatversion, core.filemode, core.bare, core.logallrefupdates, core.ignorecase,
      core.precomposeunicode, core.symlinks, core.sharedrepository, extensions.objectformat, extensions.refstorage,
      extensions.worktreeconfig, extensions.relativeworktrees, extensions.partialclone, receive.denynonfastforwards]
    reason: git init writes these keys
  - keys: [remote.*.url, remote.*.pushurl, remote.*.fetch, remote.*.push, remote.*.mirror, remote.*.tagopt,
      remote.*.prune, remote.*.promisor, remote.*.partialclonefilter, branch.*.remote, branch.*.merge,
      branch.*.rebase, branch.*.description, core.sparsecheckout, core.sparsecheckoutcone, index.sparse]
    reason: git clone writes these keys. A URL that specifies a remote helper is dropped
  - keys: [submodule.active, submodule.*.url, submodule.*.active, submodule.*.branch, core.worktree]
    reason: git submodule writes these keys. A worktree outside the writable directories is dropped
  - keys: [remote.pushdefault, remote.*.followremotehead, remote.*.gh-resolved, branch.*.pushremote,
      branch.*.vscode-merge-base, branch.*.gh-merge-base, branch.*.github-pr-owner-number, branch.*.github-pr-base-branch]
    reason: git branch -m and git remote rename rewrite these keys when they rename a section
  - keys: [lfs.repositoryformatversion, rerere.enabled, fetch.prune, merge.ff, merge.conflictstyle, rebase.autostash,
      rebase.autosquash, core.safecrlf, core.longpaths, core.untrackedcache, diff.algorithm, diff.renames,
      branch.autosetupmerge, branch.autosetuprebase, maintenance.auto]
    reason: these keys only select among built-in git behaviours
  - keys: [user.name, user.email, core.autocrlf, core.eol, core.quotepath, init.defaultbranch, pull.rebase, pull.ff,
      push.default, push.autosetupremote, commit.gpgsign, tag.gpgsign, gc.auto, color.ui, advice.detachedhead]
    reason: scripts commonly set these keys

# A job gets the user's own settings without their credentials, and without these keys and sections. Here a key also
# matches with any subsection.
omittedKeys:
  - keys: [credential, core.askpass, http.cookiefile, http.savecookies, http.sslcert, http.sslkey, http.proxysslcert,
      http.proxysslkey, sendemail.smtpsslclientkey]
    reason: these settings lead to the host's credentials
  - keys: [http.proxy, remote.proxy, core.gitproxy]
    reason: a job's connections go through the gateway
  - keys: [safe.directory]
    reason: an empty value would cancel the sandbox's own entry
  - keys: [core.fsmonitor, maintenance.repo, trace2]
    reason: these settings refer to the host's services and logs, and do not change a command's result

# The only sections that are copied under a policy that grants no files.
identitySections: [user, author, committer, init, include, includeif]

# The only sections that are copied from a file that a job could have chosen, with an include or a symlink.
recordedSections: [user, author, committer, init, core, commit, tag, gpg, filter, merge, pull, push, i18n, include, includeif]

# A job reads a copy of the file that one of the user's own settings names.
fileKeys:
  - keys: [core.excludesfile, core.attributesfile, commit.template, format.signaturefile, mailmap.file, diff.orderfile,
      blame.ignorerevsfile, fsck.skiplist, fetch.*.skiplist, receive.*.skiplist]
    reason: these files change what git records or prints
  - keys: [gpg.*.allowedsignersfile, gpg.*.revocationfile, http.sslcainfo, http.*.sslcainfo]
    reason: these files contain public keys

# The programs and scripts that one of the user's own settings names by path are readable.
programKeys:
  - keys: [filter.*.clean, filter.*.smudge, filter.*.process, merge.*.driver, hook.*.command, trailer.*.cmd,
      trailer.*.command, gpg.*.defaultkeycommand]
    reason: these commands change what git records
  - keys: [alias, pager, diff.*.textconv, diff.*.command, diff.external, difftool.*.cmd, mergetool.*.cmd, core.pager,
      core.editor, sequence.editor, interactive.difffilter]
    reason: git runs these commands for the user
