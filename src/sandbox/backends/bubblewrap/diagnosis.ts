import { readFileSync } from 'node:fs';
import { ignoreError } from '../../../common/protocol/refusal.ts';
import type { Diagnosis } from '../linux/host.ts';

const readSysctl = (name: string): string | undefined =>
  ignoreError(() => readFileSync(`/proc/sys/${name}`, 'utf8').trim());

/** Derives a cause and a fix from `errorMessage` and the host's sysctl values. */
export function diagnoseFailure(errorMessage: string, getSysctl = readSysctl): Diagnosis {
  const createDiagnosis = (cause: string, fix: string): Diagnosis => ({ cause: `${cause} (${errorMessage})`, fix });
  if (/not confined|shares the host/.test(errorMessage))
    return createDiagnosis(
      'bwrap ran the launcher without confining it',
      'Reinstall bubblewrap, and check that bwrap is not a wrapper script.',
    );
  if (/Function not implemented|Linux 5\.14/.test(errorMessage))
    return createDiagnosis(
      'a required system call is not implemented',
      'Use Linux 5.14 or newer. In a container, the seccomp profile must allow the mount system calls.',
    );
  if (getSysctl('user/max_user_namespaces') === '0' || /ENOSPC|max_\*_namespaces/.test(errorMessage))
    return createDiagnosis(
      'user namespaces are disabled, or their limit is reached',
      'Raise the limit: sysctl -w user.max_user_namespaces=15000',
    );
  const isBlocked = /namespace|not permitted|Permission denied|mount proc/i.test(errorMessage);
  if (isBlocked && getSysctl('kernel/apparmor_restrict_unprivileged_userns') === '1')
    return createDiagnosis(
      'AppArmor restricts user namespaces, as it does by default on Ubuntu',
      'Install the profile deploy/apparmor/cordon, which has the rule "userns,", or: sysctl -w kernel.apparmor_restrict_unprivileged_userns=0',
    );
  if (getSysctl('kernel/unprivileged_userns_clone') === '0')
    return createDiagnosis(
      'only root may create user namespaces on this host',
      'Enable unprivileged user namespaces: sysctl -w kernel.unprivileged_userns_clone=1',
    );
  if (isBlocked)
    return createDiagnosis(
      'user namespaces or mounts are blocked, as they are in most containers',
      'Run Cordon on the host, or start the container with --security-opt seccomp=unconfined, apparmor=unconfined and systempaths=unconfined, as a user other than root.',
    );
  return createDiagnosis(
    'bubblewrap could not create a sandbox',
    'Check that this command succeeds: bwrap --unshare-all --ro-bind / / true',
  );
}
