/** Finds the hosts that `network.registries` allows: those in the user's settings, and the tools' defaults. */
import { isIP } from 'node:net';
import { basename, dirname } from 'node:path';
import { ZipBuffer } from 'node:zlib';
import { ignoreError } from '../../../common/protocol/refusal.ts';
import { classifyAddress } from '../../network/address-classes.ts';
import { canonicalizeHost, formatTarget } from '../../network/destination.ts';
import { findUrls } from './credentials.ts';
import { expandPath, findPrograms, isTrustedFile, isTrustedPath, type SettingsHost } from './host-files.ts';
import type { UserToolSettings } from './read-settings.ts';
import type { DefaultRegistryDefinition } from './schema.ts';

export interface Registries {
  /** Canonical destinations, for `network.allow`. */
  readonly allow: readonly string[];
  /** Those of `allow` that the user's settings name. */
  readonly userRegistries: readonly string[];
  /** Why a registry may be missing from `allow`. */
  readonly notices: readonly string[];
}

const MAX_PROGRAM_BYTES = 16 * 2 ** 20;
const DEFAULT_PORTS: Readonly<Record<string, number>> = { 'http:': 80, 'https:': 443 };

/** Returns `host:port`, or nothing unless `text` is an HTTP URL whose host is a name or a unicast address. */
function parseDestinations(text: string): string[] {
  const url = URL.parse(text.replace(/^\w+\+/, ''));
  const [host, defaultPort] = [canonicalizeHost(url?.hostname ?? ''), DEFAULT_PORTS[url?.protocol ?? '']];
  if (!host || !defaultPort || url?.port === '0') return [];
  if (isIP(host) && !['public', 'private', 'loopback'].includes(classifyAddress(host))) return [];
  return [formatTarget({ host, port: Number(url?.port || defaultPort) })];
}

/** Reads a default from the installed tool, so that it follows the tool's version and its distributor's changes. */
function readDefaults(host: SettingsHost, { files, zipEntry, pattern }: DefaultRegistryDefinition): string[] {
  for (const template of files) {
    for (const path of expandPath(host, template).filter((candidate) => isTrustedPath(host, candidate))) {
      const bytes = host.tracker.readBytes(path, MAX_PROGRAM_BYTES);
      if (!isTrustedFile(host, path)) continue;
      const content = bytes && zipEntry ? ignoreError(() => new ZipBuffer(bytes).get(zipEntry).contentSync()) : bytes;
      const urls = [...(content?.toString('latin1') ?? '').matchAll(pattern)].flatMap((match) => match.slice(1));
      if (urls.length > 0)
        return urls.flatMap((url) => parseDestinations(url.includes('://') ? url : `https://${url}`));
    }
  }
  return [];
}

/** cargo's default is compiled into it, and only an index's config.json has its download URL. Its cache has both. */
const listCargoIndexes = (host: SettingsHost): { hostName: string; downloads: string[] }[] =>
  expandPath(host, '${CARGO_HOME:-~/.cargo}/registry/index/*/config.json').flatMap((path) => {
    const hostName = /^(.+)-[\da-f]{16}$/.exec(basename(dirname(path)))?.[1];
    const downloadUrl = /"dl"\s*:\s*"([^"]+)"/.exec(host.tracker.readText(path) ?? '')?.[1];
    return hostName && downloadUrl && isTrustedFile(host, path)
      ? [{ hostName, downloads: parseDestinations(downloadUrl) }]
      : [];
  });

export function findRegistries(allSettings: readonly UserToolSettings[], host: SettingsHost): Registries {
  const allow: string[] = [];
  const userRegistries: string[] = [];
  const notices: string[] = [];
  const defaultsByPattern = new Map<string, string[]>();
  for (const { tool, settings, errors } of allSettings) {
    if (!tool.registries) continue;
    const { indexes, downloads, offline, inherits, defaults, replacedBy, hasWrapper } = tool.registries;
    const parentSettings = allSettings.find((other) => other.tool.name === inherits)?.settings ?? [];
    const hasSetting = (pattern: RegExp): boolean =>
      [...settings, ...parentSettings].some(
        ({ key, value, isTrusted }) =>
          isTrusted &&
          (pattern.test(`${key}=${value}`) || (pattern.test(key) && !/^(?:false|no|n|off|f|0|)$/i.test(value))),
      );
    const isOffline = hasSetting(offline);
    const listDestinations = (isTrusted: boolean): string[] =>
      settings
        .filter((setting) => setting.isTrusted === isTrusted && setting.isVisible)
        .filter(({ key }) => downloads.test(key) || (indexes.test(key) && !isOffline))
        // GOSUMDB is a host name, optionally followed by a key and a URL.
        .flatMap(({ key, value }) =>
          findUrls(key === 'gosumdb' ? value.replace(/^([\w-]+\.[\w.-]+)\S*$/, 'https://$1') : value),
        )
        .flatMap(parseDestinations);
    const configuredHosts = listDestinations(true);
    userRegistries.push(...configuredHosts);
    for (const destination of listDestinations(false).filter((entry) => !configuredHosts.includes(entry)))
      notices.push(
        `${tool.name}'s registry ${destination} is not allowed, since a job could have changed that setting.`,
      );
    notices.push(...errors);
    if (isOffline || errors.length > 0) continue;

    const isInstalled = tool.programs.some((program) => findPrograms(host, program).length > 0);
    const usesDefaults = !hasSetting(replacedBy);
    const groups = defaults.map((definition) =>
      defaultsByPattern.getOrInsertComputed(definition.pattern.source, () => readDefaults(host, definition)),
    );
    if (tool.name === 'cargo') {
      for (const { hostName, downloads: downloadHosts } of listCargoIndexes(host)) {
        if (configuredHosts.some((entry) => entry.startsWith(`${hostName}:`))) userRegistries.push(...downloadHosts);
        else groups.push([...parseDestinations(`https://${hostName}`), ...downloadHosts]);
      }
    }
    // A user who names the default index also needs its file host.
    const isUsed = usesDefaults && (isInstalled || hasWrapper);
    allow.push(...groups.filter(([index = '']) => isUsed || configuredHosts.includes(index)).flat());
    if (isInstalled && usesDefaults && groups.flat().length === 0 && (defaults.length > 0 || tool.name === 'cargo'))
      notices.push(`${tool.name} has no registry set, and its default was not found in its files.`);
  }
  const sortUnique = (entries: string[]): string[] => [...new Set(entries)].sort();
  return { allow: sortUnique([...allow, ...userRegistries]), userRegistries: sortUnique(userRegistries), notices };
}
