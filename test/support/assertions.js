// Assertions shared by the file, git and policy tests.
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { waitUntil } from './daemon.js';

export const CANARY = 'canary-7f3a';

/** Returns request parameters for the default policy plus these `filesystem` keys. */
export const withFiles = (filesystem) => ({ policy: { extends: 'workspace', filesystem } });
export const readText = (...segments) => readFileSync(join(...segments), 'utf8');
export const pathExists = (...segments) => existsSync(join(...segments));
export const listTree = (directory) => readdirSync(directory, { recursive: true }).sort();

/** Asserts exit code 0 with no denial or notice, and that the output equals `stdout` if that is defined. */
export function assertSucceeded(t, result, stdout, message = 'the job succeeds without a denial') {
  const { exitCode, denials, notices } = result;
  t.strictSame(
    { exitCode, denials, notices, stdout: result.stdout },
    { exitCode: 0, denials: [], notices: undefined, stdout: stdout ?? result.stdout },
    message,
    { stderr: result.stderr },
  );
}

/** Asserts a non-zero exit code other than 127 (command not found), and that the output does not contain CANARY. */
export function assertFailed(t, result, message = 'the job fails') {
  const { outcome, exitCode, stdout, stderr } = result;
  t.ok(outcome === 'exited' && exitCode > 0 && exitCode !== 127 && !(stdout + stderr).includes(CANARY), message, {
    result,
  });
}

/** Asserts a non-zero exit code and a denial with `rule`. Seatbelt does not report denied writes. */
export function assertDenied(t, result, rule, message = `the job is denied by ${rule}`) {
  const hasDenial = result.backend === 'seatbelt' || result.denials.some((denial) => denial.rule === rule);
  t.ok(result.exitCode > 0 && hasDenial, message, { result });
}

/** Asserts a `filesystem.hide` denial and output without CANARY. The exit code may be 0 if the job read a mask. */
export function assertHidden(t, result, message = 'the file is hidden') {
  const { backend, denials, stdout, stderr } = result;
  const hasDenial = backend === 'seatbelt' || denials.some(({ rule }) => rule.startsWith('filesystem.hide'));
  t.ok(hasDenial && !(stdout + stderr).includes(CANARY), message, { result });
}

/** Asserts exit code 0 and a change quarantined under `rule`. Seatbelt denies the write instead. */
export function assertQuarantined(t, result, rule, message = `the change is quarantined by ${rule}`) {
  const { backend, exitCode, denials } = result;
  const isQuarantined =
    exitCode === 0 && denials.some((denial) => denial.rule === rule && denial.hint.includes('quarantine restore'));
  t.ok(backend === 'seatbelt' ? exitCode > 0 : isQuarantined, message, { result });
}

/** Returns request parameters for the default policy plus the YAML that a denial's `hint` suggests. */
export function parseHintPolicy({ hint }) {
  return { policy: { extends: 'workspace', ...parse(hint.split('add to the policy: ')[1]) } };
}

/** Runs `beforeScript` in a job, `hostScript` on the host while the job blocks, then `afterScript` in the job. */
export async function runWithHostScript(daemon, workspace, { beforeScript = ':', hostScript, afterScript = ':' }) {
  const shell = `${beforeScript}; : >blocked; until [ -e resume ]; do sleep 0.01; done; ${afterScript}`;
  const resultPromise = daemon.runShell(workspace, shell);
  await waitUntil(() => pathExists(workspace, 'blocked'));
  // After two round trips, the daemon has processed every event that `beforeScript` caused.
  await daemon.call('version', {});
  await daemon.call('version', {});
  daemon.runOnHost(workspace, `${hostScript}; : >resume`);
  return resultPromise;
}
