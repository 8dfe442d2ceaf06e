/** Pure: the rules that require a user namespace, custom mounts or a transparent gateway. */
import { quoteText } from '../../../common/protocol/validation.ts';
import { isForwardedPort } from '../../../network/listeners/proxied-listener.ts';
import { hasLoopbackRange } from '../../../policy/network/address-classes.ts';
import { parseDestination } from '../../../policy/network/destination.ts';
import type { Plan } from '../../../policy/plan.ts';
import { containsSystemFiles } from '../../../policy/system-grants.ts';
import type { BackendRequirements } from '../../backend.ts';
import type { HostUser } from '../../launcher/launch.ts';
import type { UnsupportedRule } from '../unsupported-rule.ts';

/** The Landlock rules and the seccomp filters must fit in one packet to the launcher. */
const MAX_GRANT_BYTES = 48 * 1024;

/** A root daemon's job has uid 0 and no capabilities, unless it runs as `hostUser`. It can write only that user's files. */
function findUnsupportedRootGrant({ grants }: Plan, hostUser: HostUser | undefined): UnsupportedRule | undefined {
  const workaround = 'Run Cordon as an ordinary user';
  for (const { path, source, access, owner, rule } of grants) {
    if (!hostUser && source !== 'system' && containsSystemFiles(path))
      return { rule, action: `hide the root-only files in ${quoteText(path)} from a root daemon's job`, workaround };
    if (access === 'write' && source !== 'socket' && owner.uid !== (hostUser?.uid ?? 0)) {
      const action = `let a root daemon's job of uid ${hostUser?.uid ?? 0} write ${quoteText(path)}, owned by uid ${owner.uid}`;
      return { rule, action, workaround };
    }
  }
  return undefined;
}

function findUnsupportedLoopbackRule({ network }: Plan): UnsupportedRule | undefined {
  for (const destination of network.allow.map(parseDestination)) {
    if (!hasLoopbackRange(destination.hosts) || isForwardedPort(destination)) continue;
    return {
      rule: `network.allow: ${destination.text}`,
      action: "distinguish these host addresses from the job's own servers",
      workaround: 'Specify 127.0.0.1 or localhost, with one port above 1023',
    };
  }
  return undefined;
}

export function findUnsupportedHostedRule(
  { plan, isStaged }: BackendRequirements,
  hostUser?: HostUser,
): UnsupportedRule | undefined {
  if (isStaged) return { rule: 'writes: "staged"', action: 'stage writes, which requires an overlay mount' };
  if (plan.account.groups) {
    const workaround = "Run a daemon as that user, or connect as the daemon's user";
    return { rule: 'principals', action: `run a job as uid ${plan.account.uid} for a root daemon`, workaround };
  }
  const grantBytes = plan.grants.reduce((totalBytes, { path }) => totalBytes + Buffer.byteLength(path) + 20, 0);
  const action = `enforce ${plan.grants.length} grants of ${grantBytes} bytes, since the limit is ${MAX_GRANT_BYTES}`;
  if (grantBytes > MAX_GRANT_BYTES) return { rule: 'filesystem', action, workaround: 'Grant their parent directories' };
  return (
    (plan.account.isHostRoot ? findUnsupportedRootGrant(plan, hostUser) : undefined) ??
    findUnsupportedLoopbackRule(plan)
  );
}
