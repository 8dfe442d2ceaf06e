/** Parses and serializes the tools' settings files. Comments are not kept, since they often contain old credentials. */
import { DOMImplementation, DOMParser, type Element, onErrorStopParsing, XMLSerializer } from '@xmldom/xmldom';
import { parse as parseProperties, stringify as stringifyProperties } from 'dot-properties';
import ini from 'ini';
import { parse as parseToml, stringify as stringifyToml } from 'smol-toml';
import { parse as parseYaml, stringify as stringifyYaml } from 'yaml';
import type { FileDefinition } from './schema.ts';

export type Table = Record<string, unknown>;

interface Format {
  /** Throws if `text` is invalid. The error may quote `text`. */
  parse(text: string): unknown;
  stringify(table: Table): string;
  /** Returns a file with which the tool fails instead of using its defaults. `message` is one line of plain text. */
  createFailingFile(message: string): string;
  readonly encoding?: 'latin1';
}

export const isTable = (value: unknown): value is Table =>
  typeof value === 'object' && value !== null && !Array.isArray(value) && !(value instanceof Date);

function matchLine(pattern: RegExp, line: string): string[] {
  const match = pattern.exec(line);
  if (!match) throw new SyntaxError('invalid line');
  return match.slice(1);
}

const listSettingLines = (text: string): string[] =>
  text.split(/\r\n?|\n/).filter((line) => !/^\s*(?:[#;]|$)/.test(line));

const formatLines = (table: unknown, formatLine: (key: string, value: string) => string): string =>
  Object.entries(table as Record<string, string>)
    .map(([key, value]) => `${formatLine(key, value)}\n`)
    .join('');

/** Python's configparser differs from npm's INI: `key: value`, indented continuation lines, and no quoting. */
function parsePythonIni(text: string): Table {
  const sections = new Map<string, Map<string, string>>();
  let section: Map<string, string> | undefined;
  let option: { key: string; indent: number } | undefined;
  for (const line of listSettingLines(text)) {
    const indent = line.search(/\S/);
    const sectionName = /^\s*\[(.+)\]/.exec(line)?.[1];
    if (section && option && indent > option.indent) {
      section.set(option.key, `${section.get(option.key)}\n${line.trim()}`);
    } else if (sectionName !== undefined) {
      section = sections.getOrInsert(sectionName, new Map());
      option = undefined;
    } else {
      const [name = '', value = ''] = matchLine(/^([^=:]+)[=:](.*)$/, line);
      if (!section) throw new SyntaxError('no section header');
      option = { key: name.trim().toLowerCase().replaceAll('_', '-').replace(/^--/, ''), indent };
      section.set(option.key, value.trim());
    }
  }
  return Object.fromEntries([...sections].map(([name, options]) => [name, Object.fromEntries(options)]));
}

function parseYarnrcLine(line: string): [string, unknown] {
  const [key = '', value = ''] = matchLine(
    /^("(?:[^"\\]|\\.)*"|[^\s"]+?):?\s+("(?:[^"\\]|\\.)*"|[^\s"#]+)\s*(?:#.*)?$/,
    line,
  );
  const parseWord = (word: string): unknown => (/^"|^(?:true|false|\d+)$/.test(word) ? JSON.parse(word) : word);
  return [String(parseWord(key)), parseWord(value)];
}

/** Maven's settings use neither attributes nor mixed content. Repeated elements become an array. */
function convertElement(element: Element): unknown {
  if (element.children.length === 0) return element.textContent?.trim() ?? '';
  const groups = Map.groupBy(element.children, (child) => child.tagName);
  return Object.fromEntries(
    [...groups].map(([name, children]) => [
      name,
      children[1] ? children.map(convertElement) : children.map(convertElement)[0],
    ]),
  );
}

function stringifyXml(table: Table): string {
  const document = new DOMImplementation().createDocument(null, '');
  const createElements = (parent: Table): Element[] =>
    Object.entries(parent).flatMap(([name, values]) =>
      [values].flat().map((value) => {
        const element = document.createElement(name);
        const children = isTable(value) ? createElements(value) : [document.createTextNode(String(value))];
        for (const child of children) element.appendChild(child);
        return element;
      }),
    );
  return createElements(table)
    .map((root) => `${new XMLSerializer().serializeToString(root)}\n`)
    .join('');
}

const createInvalidFile = (message: string): string => `] ${message}\n`;
/** These tools accept any syntax, so they get a registry whose name never resolves. */
const INVALID_REGISTRY = 'https://cordon-could-not-read-your-settings.invalid/';

export const FORMATS: Record<Exclude<FileDefinition['format'], 'gradle-script'>, Format> = {
  ini: {
    parse: (text) => ini.parse(text),
    stringify: (table) => ini.stringify(table),
    createFailingFile: (message) => `# ${message}\nregistry=${INVALID_REGISTRY}\nignore-scripts=true\n`,
  },
  'python-ini': {
    parse: parsePythonIni,
    stringify: (table) =>
      formatLines(
        table,
        (name, options) =>
          `[${name}]\n${formatLines(options, (key, value) => `${key} = ${value.replaceAll('\n', '\n  ')}`)}`,
      ),
    createFailingFile: createInvalidFile,
  },
  yaml: {
    parse: (text) => (parseYaml(text, { logLevel: 'error', uniqueKeys: false, merge: true }) as unknown) ?? {},
    stringify: (table) => stringifyYaml(table, { lineWidth: 0 }),
    createFailingFile: createInvalidFile,
  },
  yarnrc: {
    parse: (text) => Object.fromEntries(listSettingLines(text).map(parseYarnrcLine)),
    stringify: (table) => formatLines(table, (key, value) => `${JSON.stringify(key)} ${JSON.stringify(value)}`),
    createFailingFile: createInvalidFile,
  },
  toml: {
    parse: (text) => parseToml(text),
    stringify: (table) => stringifyToml(table),
    createFailingFile: createInvalidFile,
  },
  'go-env': {
    // Go skips other lines.
    parse: (text) =>
      Object.fromEntries(text.matchAll(/^([A-Z]\w*)=(.*)$/gm).map(([, name = '', value]) => [name, value])),
    stringify: (table) => formatLines(table, (name, value) => `${name}=${value}`),
    createFailingFile: (message) => `# ${message}\nGOFLAGS=-cordon-could-not-read-your-settings\n`,
  },
  xml: {
    parse(text) {
      const root = new DOMParser({ onError: onErrorStopParsing }).parseFromString(text, 'text/xml').documentElement;
      return root && { [root.tagName]: convertElement(root) || {} };
    },
    stringify: stringifyXml,
    createFailingFile: createInvalidFile,
  },
  properties: {
    parse: (text) => parseProperties(text),
    stringify: (table) => `${stringifyProperties(table, { lineWidth: null, latin1: true })}\n`,
    createFailingFile: (message) => `# ${message}\norg.gradle.java.home=/cordon-could-not-read-your-settings\n`,
    encoding: 'latin1',
  },
};
