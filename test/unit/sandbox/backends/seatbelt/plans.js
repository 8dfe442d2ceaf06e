// macOS plan fixtures, built without file system access so that they are identical on every host. Importing
// emulate-macos.js makes FileRules case-insensitive.
await import('../../../../support/emulate-macos.js');
const { PatternList } = await import('../../../../../src/policy/patterns.ts');
const { FileRules } = await import('../../../../../src/workspace/rules/file-rules.ts');

export const { compileProfile, getProfileArguments } =
  await import('../../../../../src/sandbox/backends/seatbelt/compile.ts');

export const WORKSPACE = '/Users/me/work/app';

const createGrant = (path, access, source = 'policy') => ({
  path,
  access,
  source,
  rule: `filesystem.${access}: ${path}`,
});

/** Each of `grants` is `[path, access, source]`. `hide`, `hideUncommitted` and `protect` are arrays of patterns. */
export function createRules(grants, { workspace = WORKSPACE, links = [], reserved = [], ...policy } = {}) {
  const createList = (name) =>
    new PatternList(
      (policy[name] ?? []).map((value) => ({ key: `filesystem.${name}`, value })),
      { home: '/Users/me', roots: [workspace], matchesHostPath: () => false },
      { resolvePath: (path) => ({ path }) },
    );
  return new FileRules({
    policy: { expose: [], ...policy },
    ...{
      extendsChain: [],
      account: { home: '/Users/me' },
      gitSettings: [],
      alternateCheckouts: [],
      denialsByMarker: new Map(),
      workspace: { path: workspace },
      links,
      reserved,
    },
    grants: [createGrant('/usr/bin', 'read', 'system'), ...grants.map((fields) => createGrant(...fields))],
    ...Object.fromEntries(['hide', 'hideUncommitted', 'protect'].map((name) => [name, createList(name)])),
  });
}

export const PROFILE_INPUTS = {
  privateDirectory: '/private/tmp/cordon-501/a1',
  generatedFiles: ['/private/tmp/cordon-501/a1/run/ca.pem'],
  programs: ['/opt/cordon/dist/bin/cordon-launcher'],
};

export const PLAN_CASES = {
  sealed: [createRules([]), PROFILE_INPUTS],
  workspace: [
    createRules(
      [
        ['/Users/me/.cargo/bin', 'read', 'toolchain'],
        [WORKSPACE, 'write'],
        ['/private/tmp/db.sock', 'read', 'socket'],
      ],
      {
        links: [{ path: '/Users/me/app', target: WORKSPACE }],
        hide: ['services/api/*.db'],
        hideUncommitted: ['.env*', '!.env*/', '!.env.example', '*.pem', '.ssh/'],
        protect: ['**/.vscode/tasks.json'],
        protectGit: true,
      },
    ),
    { ...PROFILE_INPUTS, proxyPort: 50123 },
  ],
};
