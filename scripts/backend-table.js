// Checks one policy per rule against each backend. When run as a script, writes the table into docs/backends.md.
import { mkdtempSync, readFileSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { FsDependencyTracker } from '../src/os/fs-dependency-tracker.ts';
import { resolvePlan } from '../src/policy/resolve.ts';
import { findUnsupportedFirejailRule } from '../src/sandbox/backends/firejail/compile.ts';
import { findUnsupportedLandlockRule } from '../src/sandbox/backends/landlock/compile.ts';
import { findUnsupportedSeatbeltRule } from '../src/sandbox/backends/seatbelt/unsupported-rules.ts';

const RULE_CHECKS = {
  bubblewrap: () => undefined,
  firejail: findUnsupportedFirejailRule,
  landlock: findUnsupportedLandlockRule,
  seatbelt: findUnsupportedSeatbeltRule,
};

const createFileRequest = (filesystem) => ({ policy: { filesystem: { write: ['$WORKSPACE'], ...filesystem } } });
const createNetworkRequest = (rules) => ({ policy: { network: rules } });

const REQUESTS_BY_TITLE = {
  'The `sealed` policy': { policy: 'sealed' },
  'The `workspace-unmasked` policy': { policy: 'workspace-unmasked' },
  // On macOS these policies do not set hideCredentials, which has a separate row.
  'The `read-only`, `workspace` and `packages` policies': {
    policy: { extends: 'workspace', filesystem: { hideCredentials: false } },
  },
  '`filesystem.read`, `write`, `toolchains`': createFileRequest({ read: ['/usr/share'], toolchains: true }),
  'A grant of all of `/tmp`': createFileRequest({ write: ['/tmp'] }),
  '`filesystem.hide`, `hideUncommitted`': createFileRequest({ hide: ['*.db'] }),
  '`filesystem.hideCredentials`': createFileRequest({ hideCredentials: true }),
  '`filesystem.protect`': createFileRequest({ protect: ['deploy'] }),
  '`filesystem.protectGit`': createFileRequest({ protectGit: true }),
  '`network.allow`, `deny`': createNetworkRequest({ allow: ['*.example.com'], deny: ['a.example.com'] }),
  '`network.allow` of one loopback port': createNetworkRequest({ allow: ['127.0.0.1:5432'] }),
  '`network.allow` of a loopback range, or a loopback port below 1024': createNetworkRequest({
    allow: ['127.0.0.0/24:5432'],
  }),
  '`network.expose`': createNetworkRequest({ expose: [3000] }),
  '`secrets`': { policy: { network: { allow: ['example.com'] }, secrets: { KEY: { hosts: ['example.com'] } } } },
  '`env`, `limits`': { policy: { env: { pass: ['CI'] }, limits: { processes: 8, disk: '1MB' } } },
  '`writes: "staged"`': { policy: 'workspace-unmasked', isStaged: true },
  'A root daemon, and a grant such as `/etc`': {
    policy: { filesystem: { read: ['/etc'] } },
    account: { isHostRoot: true },
  },
  "A root daemon, and another user's job": { policy: 'sealed', account: { groups: [] } },
};

export function createBackendTable() {
  const workspace = realpathSync(mkdtempSync('/var/tmp/cordon-'));
  const baseAccount = {
    uid: 1000,
    gid: 1000,
    name: 'user',
    home: '/home/user',
    registeredHome: '/home/user',
    isHostRoot: false,
  };
  try {
    const rows = Object.entries(REQUESTS_BY_TITLE).map(([name, { policy, account, isStaged = false }]) => {
      const host = { account: { ...baseAccount, ...account }, policyDirectory: workspace, reserved: [] };
      const plan = resolvePlan({ policy, workspace, searchPath: '/usr/bin' }, host, new FsDependencyTracker());
      return [
        name,
        ...Object.values(RULE_CHECKS).map((findUnsupportedRule) =>
          findUnsupportedRule({ plan, isStaged }) ? 'refused' : 'yes',
        ),
      ];
    });
    const header = ['Rule', ...Object.keys(RULE_CHECKS)];
    return [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |\n`).join('');
  } finally {
    rmSync(workspace, { recursive: true });
  }
}

if (process.argv[1] === import.meta.filename) {
  const pagePath = join(import.meta.dirname, '../docs/backends.md');
  writeFileSync(pagePath, readFileSync(pagePath, 'utf8').replace(/^\| Rule \|.*\n(?:\|.*\n)*/m, createBackendTable));
}
