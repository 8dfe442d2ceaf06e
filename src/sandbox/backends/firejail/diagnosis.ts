import type { Diagnosis } from '../linux/host.ts';

/** Derives a cause and a fix from firejail's or the launcher's `errorMessage`. */
export function diagnoseFailure(errorMessage: string): Diagnosis {
  const createDiagnosis = (cause: string, fix: string): Diagnosis => ({ cause: `${cause} (${errorMessage})`, fix });
  if (/not allowed to use Firejail/i.test(errorMessage))
    return createDiagnosis(
      'this user may not run firejail',
      'List the user in /etc/firejail/firejail.users. firejail always rejects the user "nobody".',
    );
  if (/not confined|shares the host/.test(errorMessage))
    return createDiagnosis(
      'firejail ran the launcher without confining it, as it does inside a container or another sandbox',
      'Run Cordon on the host, or use the landlock backend.',
    );
  if (/line \d+ .* is invalid/.test(errorMessage))
    return createDiagnosis('firejail rejected a line of the profile', 'Use firejail 0.9.72 or newer.');
  return createDiagnosis(
    'firejail could not create a sandbox',
    'firejail must be setuid root, and the daemon must not run with no_new_privs. Check that this command succeeds: firejail --noprofile --net=none true',
  );
}
