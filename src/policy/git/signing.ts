/** Makes git sign through an agent whose socket the policy grants. No private key enters a sandbox. */
import { basename, join } from 'node:path';
import type { Denial } from '../../common/protocol/results.ts';
import type { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { quoteForShell } from '../generated-files.ts';
import { GIT_RUNTIME_DIRECTORY, type GitFileSet } from './file-set.ts';

export interface SigningHost {
  /** The real paths of the granted sockets. */
  readonly sockets: readonly string[];
  /** The caller's SSH_AUTH_SOCK, with symlinks resolved. */
  readonly sshSocket: string | undefined;
  /** Undefined if jobs can write it. */
  readonly gnupgHome: string | undefined;
  readonly tracker: FsDependencyTracker;
}

/** GnuPG's public keys and their validity, in its three storage formats. */
const KEYRING_FILES = ['pubring.kbx', 'pubring.gpg', 'public-keys.d/pubring.db', 'trustdb.gpg'];
const MAX_KEYRING_BYTES = 32 * 2 ** 20;
const PUBLIC_KEY_PATTERN = /^(?:ssh|ecdsa|sk)-[\w@.-]+ [\w+/=]+/;

/** Returns the public key in the file `keyPath`, or in the .pub file of the private key `keyPath`. */
export const readPublicKey = (keyPath: string, readText: (path: string) => string | undefined): string | undefined =>
  PUBLIC_KEY_PATTERN.exec(readText(`${keyPath}.pub`) ?? readText(keyPath) ?? '')?.[0];

const createAgentDenial = (target: string, instruction: string, socket: string): Denial => ({
  kind: 'network',
  target,
  rule: 'network.sockets',
  hint: `git could not sign, because private keys stay outside the sandbox. ${instruction}, and add to the policy: network: { sockets: [${JSON.stringify(socket)}] }`,
});

/** Returns the lines of a script that runs `program`, the value of gpg.ssh.program. */
export function createSshSigner(program: string, { sockets, sshSocket }: SigningHost, fileSet: GitFileSet): string[] {
  const command = `${quoteForShell(program)} "$@"`;
  if (sshSocket && sockets.includes(sshSocket)) return [`exec ${command}`];
  const instruction = `${sshSocket ? 'Load' : 'Start ssh-agent, load'} the key with ssh-add`;
  const denial = createAgentDenial(sshSocket ?? 'ssh-agent', instruction, sshSocket ?? '<the value of SSH_AUTH_SOCK>');
  // A job can still sign with a key of its own.
  return [`[ "$2" = sign ] || exec ${command}`, `${command} || ${fileSet.createFailureCommand(denial)}`];
}

/** Returns the lines of a script that runs `program`, the value of gpg.program or gpg.x509.program. */
export function createGpgSigner(program: string, host: SigningHost, fileSet: GitFileSet): string[] {
  const { sockets, gnupgHome, tracker } = host;
  const command = `${quoteForShell(program)} "$@"`;
  const socket = sockets.find((path) => /^S\.gpg-agent(?:\.extra)?$/.test(basename(path)));
  if (!socket || !gnupgHome) {
    const instruction = 'Run `gpgconf --launch gpg-agent`';
    const denial = createAgentDenial(
      'gpg-agent',
      instruction,
      '<the output of gpgconf --list-dirs agent-extra-socket>',
    );
    return [`[ "$2" = -bsau ] || exec ${command}`, `${command} || ${fileSet.createFailureCommand(denial)}`];
  }

  const keyringDirectory = `${GIT_RUNTIME_DIRECTORY}/gnupg`;
  if (!fileSet.files.some(({ path }) => path.startsWith(keyringDirectory))) {
    fileSet.addFile('gnupg/S.gpg-agent', `%Assuan%\nsocket=${socket}\n`);
    for (const name of KEYRING_FILES) {
      const content = tracker.readBytes(join(gnupgHome, name), MAX_KEYRING_BYTES);
      if (content) fileSet.addFile(`gnupg/${name}`, content);
      if (content && name.endsWith('.db')) fileSet.addFile('gnupg/common.conf', 'use-keyboxd\n');
    }
  }
  // gpg needs a writable home directory. The job's own stays separate, so that it can run an agent of its own.
  return [
    `[ -z "$GNUPGHOME" ] || exec ${command}`,
    'GNUPGHOME=$(mktemp -d) && export GNUPGHOME || exit',
    `trap 'rm -rf "$GNUPGHOME"' EXIT`,
    `cp -R '${keyringDirectory}/.' "$GNUPGHOME" && chmod -R u+w,go= "$GNUPGHOME" && ${command}`,
  ];
}
