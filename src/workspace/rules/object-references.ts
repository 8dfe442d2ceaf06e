import { join } from 'node:path';
import { getLooseObjectPath } from '../git/object-store.ts';
import type { SecretListing } from '../git/secret-objects.ts';
import type { FileRules } from './file-rules.ts';
import { CREDENTIAL_RULE } from './guard.ts';
import type { Reference } from './references.ts';

/** Returns the references that make the loose objects of the staged and stashed secrets of `checkout` unreadable. */
export const findObjectReferences = (
  rules: FileRules,
  checkout: string,
  commonDirectory: string,
  { objectIds }: SecretListing,
): Reference[] =>
  [...objectIds].flatMap(([id, relativePath]) => {
    const source = join(checkout, relativePath);
    const contentGuard = rules.isContentInspected(source) ? { rule: CREDENTIAL_RULE, path: source } : undefined;
    const hide = rules.getGuards(source, false).hide ?? contentGuard;
    const path = getLooseObjectPath(commonDirectory, id);
    return hide ? [{ path, guards: { hide: { ...hide, mode: 'unreadable' as const } } }] : [];
  });
