/** The resolver's configuration inside a sandbox: the host's, without any name or address of another machine. */
import { hostname } from 'node:os';
import type { FsDependencyTracker } from '../../os/fs-dependency-tracker.ts';
import type { GeneratedFile, Plan } from '../plan.ts';
import { isLoopback } from './address-classes.ts';
import { canonicalizeHost, matchesHost, parseDestination } from './destination.ts';
import { DNS_ADDRESS } from './dns-address.ts';

/** An ad blocker's hosts file can have a million loopback entries, and every sandbox gets a copy. */
const MAX_HOSTS_ENTRIES = 1000;

/** Bounds the size of NO_PROXY. */
const MAX_LOOPBACK_NAMES = 32;

/** Returns the fields of each line that has any, without comments. */
const parseTable = (text = ''): string[][] =>
  text.split('\n').flatMap((line) => {
    const fields = line.replace(/#.*/s, '').match(/\S+/g);
    return fields ? [fields] : [];
  });

const formatTable = (rows: readonly string[][]): string => rows.map((fields) => `${fields.join(' ')}\n`).join('');

/** Keeps the loopback entries of `hostsText`. A name in `allow` is omitted, since the gateway must resolve it. */
export function generateHostsFile(hostsText: string | undefined, hostName: string, allow: readonly string[]): string {
  const allowedNames = allow.map((entry) => parseDestination(entry).hosts).filter(({ kind }) => kind === 'name');
  const isAllowed = (name: string): boolean =>
    name !== 'localhost' && allowedNames.some((hosts) => matchesHost(hosts, canonicalizeHost(name) ?? name));
  const rows = parseTable(hostsText)
    .values()
    .filter(([address = '']) => isLoopback(address))
    .map(([address = '', ...names]) => [address, ...names.filter((name) => !isAllowed(name))])
    .filter((fields) => fields.length > 1)
    .take(MAX_HOSTS_ENTRIES)
    .toArray();
  const hasName = (name: string): boolean => rows.some((fields) => fields.includes(name, 1));
  if (!hasName('localhost')) rows.unshift(['127.0.0.1', 'localhost'], ['::1', 'localhost']);
  if (!hasName(hostName)) rows.push(['127.0.0.1', hostName]);
  return formatTable(rows);
}

/** `allow` is the policy's `network.allow`. */
export function generateResolverFiles(allow: readonly string[], tracker: FsDependencyTracker): GeneratedFile[] {
  // Without `multi on`, glibc returns only the first entry for a name. The other settings may name a domain.
  const hostConf = formatTable(parseTable(tracker.readText('/etc/host.conf')).filter(([key]) => key === 'multi'));
  // Determines the order of getaddrinfo's results.
  const gaiConf = formatTable(parseTable(tracker.readText('/etc/gai.conf')));
  // systemd's module resolves *.localhost.
  const hasMyHostname = /^hosts:[^#\n]*\bmyhostname\b/m.test(tracker.readText('/etc/nsswitch.conf') ?? '');
  const files = {
    '/etc/nsswitch.conf': `passwd: files\ngroup: files\nhosts: files${hasMyHostname ? ' myhostname' : ''} dns\n`,
    '/etc/hostname': `${hostname()}\n`,
    '/etc/hosts': generateHostsFile(tracker.readText('/etc/hosts'), hostname(), allow),
    '/etc/resolv.conf': `nameserver ${DNS_ADDRESS}\nsearch .\n`,
    ...(hostConf && { '/etc/host.conf': hostConf }),
    ...(gaiConf && { '/etc/gai.conf': gaiConf }),
  };
  return Object.entries(files).map(([path, content]) => ({ path, content }));
}

/** Returns the names in the sandbox's /etc/hosts, for NO_PROXY. Omits a name with an allowed subdomain, which it would match. */
export function listLoopbackNames({ files, network }: Plan): string[] {
  const hostsText = files.find(({ path }) => path === '/etc/hosts')?.content.toString();
  const names = new Set(
    parseTable(hostsText).flatMap(([, ...names]) => names.flatMap((name) => canonicalizeHost(name) ?? [])),
  );
  return [...names]
    .filter((name) => !network.allow.some((entry) => entry.toLowerCase().includes(`.${name}`)))
    .slice(0, MAX_LOOPBACK_NAMES);
}
