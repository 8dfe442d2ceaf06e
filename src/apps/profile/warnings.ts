import { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import { isWritable, type Plan } from '../../policy/plan.ts';

const ENGINE_SOCKET_PATTERN = /(?:docker|podman|containerd|crio|buildkitd?|lxd|incus|libvirt|systemd|dbus|\/bus$)/;

/** Returns a warning for each grant in `plan` that has a known security risk. */
export function listWarnings(plan: Plan): string[] {
  const { policy, network, grants, account, env } = plan;
  const tracker = new FsDependencyTracker();
  const pathDirectories = new Set((env.PATH ?? '').split(':').filter((directory) => directory.startsWith('/')));
  const broadEntries = network.allow.filter((entry) => entry.startsWith('*') || entry.includes('/'));
  const warnings: string[] = [];
  for (const directory of pathDirectories)
    if (isWritable(plan, tracker.resolvePath(directory).path))
      warnings.push(`${directory} is writable and on your PATH. The host may run a job's programs from it.`);
  for (const { source, path } of grants)
    if (source === 'socket' && ENGINE_SOCKET_PATTERN.test(path))
      warnings.push(
        `${path} is the socket of a container engine or a service manager. A job can use it to control the host.`,
      );
  for (const { source, path, rule } of grants)
    if (source === 'policy' && isWithin(account.home, path))
      warnings.push(`"${rule}" covers the home directory, where only well-known credential files are hidden.`);
  if (Object.keys(policy.secrets).length > 0 && broadEntries.length > 0)
    warnings.push(`A job can use secrets, and exfiltrate the responses to ${broadEntries.join(', ')}.`);
  for (const [name, { reveal }] of Object.entries(policy.secrets))
    if (reveal) warnings.push(`The job gets the real value of ${name}, and can send it to any allowed host.`);
  if (!policy.protectGit && grants.some(({ access }) => access === 'write'))
    warnings.push("filesystem.protectGit is off. A job can install a hook for the host's git.");
  return warnings;
}
