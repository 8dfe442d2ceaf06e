// The import rules of src/ and guest/, which `npm run lint` enforces. Type-only imports count.

/** Each directory of src/, and the others that it may import. */
const LAYERS = {
  common: [],
  os: ['common'],
  policy: ['common', 'os'],
  audit: ['common', 'os'],
  access: ['common', 'os', 'policy', 'audit'],
  network: ['common', 'os', 'policy'],
  workspace: ['common', 'os', 'policy'],
  sandbox: ['common', 'os', 'policy', 'network', 'workspace'],
  jobs: ['common', 'os', 'policy', 'network', 'workspace', 'sandbox'],
  daemon: ['common', 'os', 'policy', 'audit', 'access', 'network', 'workspace', 'sandbox', 'jobs'],
  client: ['common'],
  apps: ['common', 'os', 'policy', 'audit', 'network', 'workspace', 'sandbox', 'jobs', 'daemon', 'client'],
};

const matchLayers = (layers) => `^src/(${layers.join('|')})/`;

const rules = [
  ...Object.entries(LAYERS).map(([layer, allowed]) => ({
    name: `layer-${layer}`,
    from: { path: matchLayers([layer]) },
    to: { path: '^(src|test|scripts)/', pathNot: matchLayers([layer, ...allowed]) },
  })),
  {
    name: 'outside-every-layer',
    module: { path: '^src/', pathNot: matchLayers(Object.keys(LAYERS)), numberOfDependentsLessThan: 100 },
    from: {},
  },
  {
    name: 'guest-imports-only-common',
    from: { path: '^guest/' },
    to: { path: '^(src|test|scripts)/', pathNot: matchLayers(['common']) },
  },
  { name: 'host-imports-no-guest', from: { path: '^src/' }, to: { path: '^guest/', pathNot: '^guest/prober/' } },
  {
    name: 'prober-only-in-verify',
    comment: '`cordon profile verify` also runs each probe outside the sandbox, as its control.',
    from: { path: '^src/', pathNot: '^src/apps/profile/verify/' },
    to: { path: '^guest/prober/' },
  },
  { name: 'koffi-only-in-ffi', from: { pathNot: '^src/os/ffi/' }, to: { path: '(^|/)node_modules/koffi/' } },
  { name: 'no-file-cycle', from: {}, to: { circular: true } },
  { name: 'no-directory-cycle', scope: 'folder', from: {}, to: { circular: true } },
];

export default {
  forbidden: rules.map((rule) => ({ severity: 'error', ...rule })),
  options: { doNotFollow: { path: 'node_modules' }, tsPreCompilationDeps: true },
};
