// Shared fixtures for the tests of hidden and protected files.
import { generateKeyPairSync } from 'node:crypto';

/** Request parameters for the control run of a denial test: the workspace is writable, with no file rule. */
export const UNGUARDED_REQUEST = {
  policy: { extends: 'sealed', filesystem: { read: ['$WORKSPACE'], write: ['$WORKSPACE'] } },
};

export const createPrivateKey = () =>
  generateKeyPairSync('ec', { namedCurve: 'P-256' }).privateKey.export({ type: 'pkcs8', format: 'pem' });

/** Returns the quarantine entries for paths in `workspace`. */
export async function listQuarantineEntries(daemon, workspace) {
  const { entries } = await daemon.call('quarantine.list', {});
  return entries.filter(({ path }) => path.startsWith(`${workspace}/`));
}

/** Returns the members of `paths`, relative to `workspace`, that are not the target of a denial of `kind`. */
export const findUnreportedPaths = ({ denials }, kind, workspace, paths) =>
  paths.filter((path) => !denials.some((denial) => denial.kind === kind && denial.target === `${workspace}/${path}`));
