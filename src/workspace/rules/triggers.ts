/** The names for which the broker queries the daemon (native/launcher/files/zones.h). */

/** An access mask as one digit, then `name` or `prefix/suffix`. The broker ignores ASCII case. */
export type Trigger = string;

const ACCESS_MASKS = { write: 2, any: 3 };
type TriggerAccess = keyof typeof ACCESS_MASKS;

export const createNameTrigger = (name: string, access: TriggerAccess): Trigger => `${ACCESS_MASKS[access]}${name}`;

/** On a case-insensitive file system, a name such as `.ſsh` is another spelling of an ASCII one. */
export const NON_ASCII_TRIGGER = createNameTrigger('', 'any');

/** Matches at least what `glob` matches. The broker cannot fold the case of non-ASCII characters. */
export function createTrigger(glob: string, access: TriggerAccess): Trigger {
  const literals = glob.split(/\[.*\]|\\.|[*?[\]\P{ASCII}]/su);
  return createNameTrigger(literals.length > 1 ? `${literals[0]}/${literals.at(-1)}` : glob, access);
}

/** The trigger for the component of `path` that lies directly in `directory`, if `path` is beneath it. */
export function getDescentTriggers(directory: string, path: string): Trigger[] {
  const [name] = path.startsWith(`${directory}/`) ? path.slice(directory.length + 1).split('/', 1) : [];
  return name ? [createNameTrigger(name, 'any')] : [];
}
