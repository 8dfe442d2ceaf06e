export type HeaderList = [name: string, value: string][];

export const parseRawHeaders = (rawHeaders: readonly string[]): HeaderList =>
  rawHeaders.flatMap((name, index) => (index % 2 === 0 ? [[name, rawHeaders[index + 1] ?? '']] : []));

export const getHeaderValues = (headers: HeaderList, lowerCaseName: string): string[] =>
  headers.filter(([name]) => name.toLowerCase() === lowerCaseName).map(([, value]) => value);

export const getHeaderTokens = (headers: HeaderList, name: string): string[] =>
  getHeaderValues(headers, name).flatMap((value) => value.toLowerCase().match(/[^\s,]+/g) ?? []);

export const omitHeaders = (headers: HeaderList, names: readonly string[]): HeaderList =>
  headers.filter(([name]) => !names.includes(name.toLowerCase()));

export const getHeadersSize = (headers: HeaderList): number => headers.flat().join('').length;
